"""Runs decoders against each other."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from tqdm import tqdm

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import RequestOutput
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.kernels.graphs import Graphs

Answer = TypeVar("Answer")


def without_captures(decode: Callable[[], Answer]) -> Answer:
    """An answer that met a new shape has timed a graph's capture, so it is decoded again.

    If it also made the cache grow, the second time captures anew what the growth dropped.
    """
    for _ in range(3):
        num_captures, decoded = Graphs.num_captures, decode()
        if Graphs.num_captures == num_captures:
            break
    return decoded


def benchmark_interleaved(
    decoders: Sequence[Decoder],
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_ids: Collection[int],
    seed: int,
    title: str,
    process_group: ProcessGroup = SINGLE_PROCESS,
    warm_up: bool = True,
) -> list[list[RequestOutput]]:
    """Every decoder's output for every prompt.

    They take turns prompt by prompt, in rotating order, so a machine that speeds up or slows down treats all alike.
    Ranks divide the prompts, so each prompt's decoders still share one device.
    """
    for decoder in decoders if warm_up else ():
        # Long enough to meet every shape of pass, the shorter drafts at the end of an answer included.
        decoder.decode(prompts[0], min(max_new_tokens, decoder.shape.depth + 4), sampling, seed=seed)
        decoder.policy.reset()
    own, outputs = range(len(prompts))[process_group.rank :: process_group.size], {}
    bar = {"desc": title, "unit": "answer", "smoothing": 0, "mininterval": 1, "disable": not process_group.is_main}
    with tqdm(total=len(own) * len(decoders), **bar) as progress, decoders[0].target.independent_passes():
        for index in own:
            for turn in range(len(decoders)):
                slot = (index + turn) % len(decoders)
                decode = partial(
                    decoders[slot].decode, prompts[index], max_new_tokens, sampling, stop_ids, seed + index
                )
                outputs[slot, index] = without_captures(decode) if warm_up else decode()
                progress.update()
    outputs = {key: decoded for part in process_group.gather(outputs) for key, decoded in part.items()}
    return [[outputs[slot, index] for index in range(len(prompts))] for slot in range(len(decoders))]

"""Times several decoders on the same prompts, interleaved so that a change in the machine's speed affects all alike."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from tqdm import tqdm

from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.kernels.graphs import Graphs

# The first attempt may capture a graph and grow the KV cache. The second then captures again the graphs that the
# growth dropped, and the third captures nothing.
_MAX_ATTEMPTS = 3

# Beyond the draft's depth. The warm-up then meets every shape of pass, the shorter drafts that end an answer included.
_EXTRA_WARM_UP_TOKENS = 4

Output = TypeVar("Output")


def without_captures(decode: Callable[[], Output]) -> Output:
    """Calls `decode`, and calls it again if its time included the capture of a CUDA graph."""
    for _ in range(_MAX_ATTEMPTS):
        captures_before = Graphs.num_captures
        output = decode()
        if Graphs.num_captures == captures_before:
            break
    return output


def rotated_order(num_decoders: int, first: int) -> list[int]:
    """Returns the decoders' indices from `first` on, wrapping around, so that each gets to run first in turn."""
    return [(first + offset) % num_decoders for offset in range(num_decoders)]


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
    """Decodes every prompt with every decoder, and returns the outputs by decoder and then by prompt.

    The decoders take turns prompt by prompt, in rotating order. Ranks divide the prompts between them, so all the
    decoders of one prompt still run on the same device.
    """
    if warm_up:
        for decoder in decoders:
            num_tokens = min(max_new_tokens, decoder.shape.depth + _EXTRA_WARM_UP_TOKENS)
            decoder.decode(prompts[0], num_tokens, sampling, seed=seed)
            decoder.policy.reset()

    local_prompt_indices = range(process_group.rank, len(prompts), process_group.size)
    progress = tqdm(
        total=len(local_prompt_indices) * len(decoders),
        desc=title,
        unit="answer",
        smoothing=0,
        mininterval=1,
        disable=not process_group.is_main,
    )
    local_outputs = {}
    with progress, decoders[0].target.independent_passes():
        for prompt_index in local_prompt_indices:
            prompt = prompts[prompt_index]
            for decoder_index in rotated_order(len(decoders), first=prompt_index):
                decoder = decoders[decoder_index]
                decode = partial(decoder.decode, prompt, max_new_tokens, sampling, stop_ids, seed + prompt_index)
                local_outputs[decoder_index, prompt_index] = without_captures(decode) if warm_up else decode()
                progress.update()

    outputs = {}
    for rank_outputs in process_group.gather(local_outputs):
        outputs.update(rank_outputs)
    return [
        [outputs[decoder_index, prompt_index] for prompt_index in range(len(prompts))]
        for decoder_index in range(len(decoders))
    ]

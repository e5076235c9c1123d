"""Runs decoders against each other."""

from collections.abc import Collection, Sequence

from tqdm import tqdm

from specalign.decoding.loop import Decoded, Decoder
from specalign.decoding.sampling import Sampling
from specalign.ranks import ALONE, World


def race(
    decoders: Sequence[Decoder],
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stop_ids: Collection[int],
    seed: int,
    title: str,
    world: World = ALONE,
    warm_up: bool = True,
) -> list[list[Decoded]]:
    """Every decoder's output for every prompt.

    They take turns prompt by prompt, in rotating order, so a machine that speeds up or slows down treats all alike.
    Ranks divide the prompts, so each prompt's decoders still share one device.
    """
    for decoder in decoders if warm_up else ():
        # Long enough to meet every shape of pass, the shorter drafts at the end of an answer included.
        decoder.decode(prompts[0], min(max_new_tokens, decoder.shape.depth + 4), sampling, seed=seed)
    own, outputs = range(len(prompts))[world.rank :: world.size], {}
    bar = {"desc": title, "unit": "answer", "smoothing": 0, "mininterval": 1, "disable": not world.is_main}
    with tqdm(total=len(own) * len(decoders), **bar) as progress, decoders[0].target.uneven_passes():
        for index in own:
            for turn in range(len(decoders)):
                slot = (index + turn) % len(decoders)
                decoded = decoders[slot].decode(prompts[index], max_new_tokens, sampling, stop_ids, seed + index)
                outputs[slot, index] = decoded
                progress.update()
    outputs = {key: decoded for part in world.gather(outputs) for key, decoded in part.items()}
    return [[outputs[slot, index] for index in range(len(prompts))] for slot in range(len(decoders))]

"""Runs decoders against each other."""

from collections.abc import Collection, Sequence

from tqdm import tqdm

from specalign.decoding.loop import Decoded, Decoder
from specalign.decoding.sampling import Sampling


def race(
    decoders: Sequence[Decoder],
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stop_ids: Collection[int],
    seed: int,
    title: str,
) -> list[list[Decoded]]:
    """Every decoder's output for every prompt.

    They take turns prompt by prompt, in rotating order, so a machine that speeds up or slows down treats all alike.
    """
    for decoder in decoders:
        # Long enough to meet every shape of pass, the shorter drafts at the end of an answer included.
        decoder.decode(prompts[0], min(max_new_tokens, decoder.shape.depth + 4), sampling, seed=seed)
    outputs: list[list[Decoded]] = [[] for _ in decoders]
    with tqdm(total=len(prompts) * len(decoders), desc=title, unit="answer", smoothing=0, mininterval=1) as progress:
        for index, prompt in enumerate(prompts):
            for turn in range(len(decoders)):
                slot = (index + turn) % len(decoders)
                outputs[slot].append(decoders[slot].decode(prompt, max_new_tokens, sampling, stop_ids, seed + index))
                progress.update()
    return outputs

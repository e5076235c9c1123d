"""Answers many prompts with the decode loop and no drafter, for a corpus or for a replay."""

from collections import abc

from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request, RequestOutput
from specalign.target.runner import ModelRunner


def generate_plain(
    target: ModelRunner,
    requests: abc.Sequence[Request],
    batch_size: int,
    on_progress: abc.Callable[[int], object] = lambda _: None,
    decoder: Decoder | None = None,
) -> abc.Iterator[tuple[int, RequestOutput]]:
    """Yields each request's index and output, as the request finishes.

    `on_progress` is called with counts of tokens that add up to each request's `max_new_tokens`. The tokens that a
    request did not need are counted when it finishes.

    The target's cache is freed at the end, unless the caller passes a `decoder` to use again, with its graphs.
    """
    # Prompts of similar lengths can then share a prefill, and a lack of memory shows at the start.
    longest_first = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
    sequences = (decoder or Decoder(target)).run([requests[index] for index in longest_first], batch_size)

    try:
        for sequence in sequences:
            on_progress(1)
            if sequence.finish_reason:
                output = sequence.to_output()
                on_progress(sequence.request.max_new_tokens - len(output.token_ids))
                yield longest_first[sequence.request_index], output
    finally:
        if decoder is None:
            target.cache.release()

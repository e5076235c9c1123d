"""Splits the time of a round into drafting, the target's pass, and everything else."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import RequestOutput
from specalign.evaluation.timing import without_captures


@dataclass(frozen=True)
class RoundMilliseconds:
    """The mean time of each part of a round."""

    drafting: float
    target: float  # its forward pass over the draft
    other: float  # mostly rejection sampling and the KV cache's rollback


@dataclass(frozen=True)
class Profile:
    """The answers that were profiled, and the time of their rounds."""

    outputs: list[RequestOutput]
    round_milliseconds: RoundMilliseconds | None  # None if every answer ended at the prefill


@dataclass
class _Timer:
    seconds: float = 0.0


def profile(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_ids: Collection[int],
) -> Profile:
    """Decodes the prompts, and times the parts of each round.

    Each reading of the clock waits for the GPU, so no reported speed comes from these answers.
    """
    draft_timer = _Timer()
    target_timer = _Timer()

    def decode(prompt: list[int]) -> RequestOutput:
        # `without_captures` may decode a prompt again, and only the last attempt counts.
        draft_timer.seconds = 0.0
        target_timer.seconds = 0.0
        return decoder.decode(prompt, max_new_tokens, sampling, stop_ids)

    outputs = []
    draft_seconds = 0.0
    target_seconds = 0.0
    with (
        _time_calls(decoder.policy, "draft", decoder.now, draft_timer),
        _time_calls(decoder.target, "forward_step", decoder.now, target_timer),
    ):
        for prompt in prompts:
            outputs.append(without_captures(partial(decode, prompt)))
            draft_seconds += draft_timer.seconds
            target_seconds += target_timer.seconds

    num_rounds = sum(len(output.rounds) for output in outputs)
    if not num_rounds:
        return Profile(outputs, round_milliseconds=None)

    other_seconds = sum(output.decode_seconds for output in outputs) - draft_seconds - target_seconds
    milliseconds = RoundMilliseconds(
        drafting=1000 * draft_seconds / num_rounds,
        target=1000 * target_seconds / num_rounds,
        other=1000 * other_seconds / num_rounds,
    )
    return Profile(outputs, milliseconds)


@contextmanager
def _time_calls(instance: Any, method_name: str, clock: Callable[[], float], timer: _Timer) -> Iterator[None]:
    """Wraps a method of one object, so that each call adds its duration to `timer`."""
    method = getattr(instance, method_name)

    def timed_method(*args: Any, **kwargs: Any) -> Any:
        started = clock()
        result = method(*args, **kwargs)
        timer.seconds += clock() - started
        return result

    setattr(instance, method_name, timed_method)
    try:
        yield
    finally:
        delattr(instance, method_name)

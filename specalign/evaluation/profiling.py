"""Splits the time of a round into drafting, the target's pass, and everything else."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.evaluation.timing import without_captures
from specalign.kernels.graphs import Graphs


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
    # A round is normally one graph. Here drafting and the target's pass get a graph each, so that they can be timed.
    round_runner = decoder.round_runner
    part_graphs = decoder.graphs
    with (
        _replaced(round_runner, "graphs", Graphs(None)),
        _time_calls(decoder.policy, "plan", decoder.now, draft_timer, Graphs(None)),
        _time_calls(decoder.policy, "draft", decoder.now, draft_timer, part_graphs),
        _time_calls(round_runner, "forward_draft", decoder.now, target_timer, part_graphs),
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


def _time_calls(
    instance: Any, method_name: str, clock: Callable[[], float], timer: _Timer, graphs: Graphs
) -> AbstractContextManager[None]:
    """Wraps a method of one object, so that each call runs through `graphs` and adds its duration to `timer`."""
    method = getattr(instance, method_name)

    def timed_method(*args: Any) -> Any:
        started = clock()
        result = graphs.run(method, *args)
        timer.seconds += clock() - started
        return result

    return _replaced(instance, method_name, timed_method)


@contextmanager
def _replaced(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object inside the block."""
    original = getattr(instance, name)
    setattr(instance, name, value)
    try:
        yield
    finally:
        setattr(instance, name, original)

"""A request to the decoder, its state while it runs, and its answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.draft import Call, Proposer, Steer
from specalign.decoding.sampling import Sampler, Sampling
from specalign.decoding.shapes import DraftShape
from specalign.target.pool import Line
from specalign.target.runner import Features


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    stop_ids: Collection[int] = ()
    seed: int | None = None
    watch: Callable[[int], bool] | None = None  # hears each new token, and says whether the answer ends with it


class Verdict(NamedTuple):
    path: list[int]  # the accepted nodes, from the root
    tokens: list[int]  # the one emitted at each of them
    offered: int  # the depth of the draft


class Round(NamedTuple):
    offered: int
    accepted: int  # drafted tokens that reached the output
    emitted: int  # those and the target's own token, unless a stop came first


@dataclass(frozen=True)
class Decoded:
    token_ids: list[int]  # the first comes from the prefill, the rest from the rounds
    finish_reason: str
    rounds: list[Round]
    prefill_seconds: float
    decode_seconds: float
    round_seconds: Sequence[float] = ()
    confidences: Sequence[list[float]] = ()  # each round's `Draft.confidences`, or none
    batch_sizes: Sequence[int] = field(default=(), compare=False)  # the rows in each round's pass
    rounds_by_drafter: Sequence[int] = field(default=(), compare=False)


def as_lists(confidences: Sequence[Tensor | None]) -> list[list[float]]:
    """With one read from the device."""
    given = [chances for chances in confidences if chances is not None]
    values = iter(torch.cat(given).tolist() if given else ())
    return [[] if chances is None else list(islice(values, len(chances))) for chances in confidences]


class Seat:
    """One drafter's part in a row. The target's features wait here through the rounds that it sits out."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self.num_rounds, self._unread = proposer, 0, list[Features]()

    def hear(self, features: Features) -> None:
        if self.proposer.taps:
            self._unread.append(features)

    def call(self, sequence: list[int], shape: DraftShape, steer: Steer | None) -> Call:
        parts, self._unread = self._unread, []
        self.num_rounds += 1
        features = {tap: torch.cat([part[tap] for part in parts]) for tap in self.proposer.taps}
        return Call(self.proposer, sequence, features, shape, steer)


class Row:
    def __init__(self, index: int, job: Job, end: int, sampler: Sampler, line: Line, seats: list[Seat]) -> None:
        self.index, self.job, self.end, self.sampler, self.line, self.seats = index, job, end, sampler, line, seats
        self.sequence = list(job.prompt)  # the target has read all of it but the last token
        self.finish_reason: str | None = None
        self.prefill_seconds = 0.0
        self._rounds, self._seconds, self._batch_sizes = list[Round](), list[float](), list[int]()
        self._confidences: list[Tensor | None] = []

    @property
    def room(self) -> int:
        """The deepest draft that cannot overshoot the end, since a round emits one token more than it accepts."""
        return self.end - len(self.sequence) - 1

    def emit(self, tokens: list[int]) -> int:
        """Returns how many of them the answer takes."""
        for count, token in enumerate(tokens, 1):
            self.sequence.append(token)
            if (self.job.watch and self.job.watch(token)) or token in self.job.stop_ids:
                self.finish_reason = "stop"
                return count
        self.finish_reason = "length" if len(self.sequence) >= self.end else None
        return len(tokens)

    def advance(self, verdict: Verdict, features: Features, confidences: Tensor | None) -> None:
        """The features are those of the accepted path."""
        self.line.keep(len(self.sequence) - 1, verdict.path)
        for seat in self.seats:
            seat.hear(features)
        emitted = self.emit(verdict.tokens)
        self._rounds.append(Round(verdict.offered, min(len(verdict.path) - 1, emitted), emitted))
        self._confidences.append(confidences)

    def note_time(self, seconds: float, batch_size: int) -> None:
        self._seconds.append(seconds)
        self._batch_sizes.append(batch_size)

    def close(self) -> None:
        self.line.keep(0)
        for seat in self.seats:
            seat.proposer.finish()

    def decoded(self) -> Decoded:
        answer = self.sequence[len(self.job.prompt) :], self.finish_reason or "cancelled", self._rounds
        times = self.prefill_seconds, sum(self._seconds), self._seconds
        by_drafter = [seat.num_rounds for seat in self.seats]
        return Decoded(*answer, *times, as_lists(self._confidences), self._batch_sizes, by_drafter)

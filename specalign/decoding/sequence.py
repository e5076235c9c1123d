"""A request to the decoder, its state while it runs, and its answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.draft import DraftRequest, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.pool import Line


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling: SamplingParams
    stop_ids: Collection[int] = ()
    seed: int | None = None
    watch: Callable[[int], bool] | None = None  # hears each new token, and says whether the answer ends with it


class VerifyResult(NamedTuple):
    path: list[int]  # the accepted nodes, from the root
    tokens: list[int]  # the one emitted at each of them
    offered: int  # the depth of the draft


class RoundStats(NamedTuple):
    offered: int
    accepted: int  # drafted tokens that reached the output
    emitted: int  # those and the target's own token, unless a stop came first


@dataclass(frozen=True)
class RequestOutput:
    token_ids: list[int]  # the first comes from the prefill, the rest from the rounds
    finish_reason: str
    rounds: list[RoundStats]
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


class DrafterState:
    """One drafter's part in a row. The target's features wait here through the rounds that it sits out."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self.num_rounds, self._unread = proposer, 0, list[HiddenStates]()

    def hear(self, hidden_states: HiddenStates) -> None:
        if self.proposer.aux_layer_ids:
            self._unread.append(hidden_states)

    def call(self, sequence: list[int], shape: DraftShape, expansion_policy: ExpansionPolicy | None) -> DraftRequest:
        parts, self._unread = self._unread, []
        self.num_rounds += 1
        hidden_states = {
            layer_id: torch.cat([part[layer_id] for part in parts]) for layer_id in self.proposer.aux_layer_ids
        }
        return DraftRequest(self.proposer, sequence, hidden_states, shape, expansion_policy)


class Row:
    def __init__(
        self, index: int, job: Request, end: int, sampler: Sampler, line: Line, drafter_states: list[DrafterState]
    ) -> None:
        self.index, self.job, self.end, self.sampler, self.line, self.drafter_states = (
            index,
            job,
            end,
            sampler,
            line,
            drafter_states,
        )
        self.sequence = list(job.prompt)  # the target has read all of it but the last token
        self.finish_reason: str | None = None
        self.prefill_seconds = 0.0
        self._rounds, self._seconds, self._batch_sizes = list[RoundStats](), list[float](), list[int]()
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

    def advance(self, verdict: VerifyResult, hidden_states: HiddenStates, confidences: Tensor | None) -> None:
        """The features are those of the accepted path."""
        self.line.keep(len(self.sequence) - 1, verdict.path)
        for drafter_state in self.drafter_states:
            drafter_state.hear(hidden_states)
        emitted = self.emit(verdict.tokens)
        self._rounds.append(RoundStats(verdict.offered, min(len(verdict.path) - 1, emitted), emitted))
        self._confidences.append(confidences)

    def note_time(self, seconds: float, batch_size: int) -> None:
        self._seconds.append(seconds)
        self._batch_sizes.append(batch_size)

    def close(self) -> None:
        self.line.keep(0)
        for drafter_state in self.drafter_states:
            drafter_state.proposer.finish()

    def decoded(self) -> RequestOutput:
        answer = self.sequence[len(self.job.prompt) :], self.finish_reason or "cancelled", self._rounds
        times = self.prefill_seconds, sum(self._seconds), self._seconds
        by_drafter = [drafter_state.num_rounds for drafter_state in self.drafter_states]
        return RequestOutput(*answer, *times, as_lists(self._confidences), self._batch_sizes, by_drafter)

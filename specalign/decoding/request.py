"""Defines a request to the decode loop, and its output."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specalign.decoding.sampling import SamplingParams
from specalign.target.hidden_states import HiddenStates


@dataclass(frozen=True)
class Request:
    """Asks for a continuation of one prompt."""

    prompt: list[int]
    max_new_tokens: int
    sampling: SamplingParams
    stop_ids: Collection[int] = ()
    seed: int | None = None
    # Called with each generated token. If it returns True, the output ends with that token.
    on_token: Callable[[int], bool] | None = None
    aux_layer_ids: Sequence[int] = ()  # the layers whose hidden states the output should have


class RoundStats(NamedTuple):
    """Counts one sequence's tokens in one round."""

    offered: int  # the depth of the verified draft, which is the most tokens that could have been accepted
    accepted: int  # drafted tokens that reached the output
    emitted: int  # those and the recovered or bonus token, unless the output stopped before it


@dataclass(frozen=True)
class RequestOutput:
    """Holds the tokens generated for a request, and the statistics of its rounds."""

    token_ids: list[int]  # the first comes from the prefill, and the rest from the rounds
    finish_reason: str  # "stop", "length" or "cancelled"
    rounds: list[RoundStats]
    prefill_seconds: float
    decode_seconds: float  # the sum of `round_seconds`
    round_seconds: Sequence[float] = ()
    confidences: Sequence[list[float]] = ()  # each round's `Draft.confidences`; empty for a draft that had none
    batch_sizes: Sequence[int] = field(default=(), compare=False)  # the number of sequences in each round
    # How many rounds each drafter drafted in, by its index.
    rounds_by_drafter: Mapping[int, int] = field(default_factory=dict, compare=False)
    # Each [prompt tokens + output tokens - 1, width], on the CPU. The target never runs on the last token.
    hidden_states: HiddenStates = field(default_factory=dict, compare=False)

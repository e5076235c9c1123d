"""Defines a request to the decode loop, and its output."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.sampling import SamplingParams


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
    rounds_by_drafter: Sequence[int] = field(default=(), compare=False)  # how many rounds each proposer drafted in


def as_lists(confidences: Sequence[Tensor | None]) -> list[list[float]]:
    """Copies every round's confidences to the host in a single read of the device. None becomes an empty list."""
    tensors = [tensor for tensor in confidences if tensor is not None]
    values = iter(torch.cat(tensors).tolist() if tensors else ())

    lists = []
    for tensor in confidences:
        length = 0 if tensor is None else len(tensor)
        lists.append(list(islice(values, length)))
    return lists

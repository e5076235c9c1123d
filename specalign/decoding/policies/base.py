"""Defines the interface between the decode loop and a draft policy."""

from abc import ABC, abstractmethod
from collections import abc
from typing import Any, NamedTuple

from torch import Tensor

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.drafter_runner import DrafterCall, DrafterRunner
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.target.runner import ModelRunner


class DraftPlan(NamedTuple):
    """Holds what the host decides before a round. Its tensors are inputs of the round's graph, and the rest its key."""

    shape: DraftShape = NO_DRAFT  # a limit on what the target verifies
    calls: tuple[DrafterCall, ...] = ()

    # These two are only for the adaptive policy.
    lookup: Draft | None = None
    calibration: Tensor | None = None  # [batch, node sources, weights]


class DraftPolicy(ABC):
    """Decides what the target verifies in each round, and runs the drafters to get it.

    The decoder calls `start` once for a set of requests, and then `plan`, `draft` and `record_results` in every round.
    """

    def __init__(self, target: ModelRunner, proposers: list[Proposer], largest_shape: DraftShape) -> None:
        self.target = target
        self.proposers = proposers
        self.drafters = [DrafterRunner(proposer, target.cache, index) for index, proposer in enumerate(proposers)]
        self.largest_shape = largest_shape  # the caches keep room for it

    def start(self, requests: abc.Sequence[Request], verification_budget: int | None) -> None:  # noqa: B027
        """Prepares for a call of `Decoder.run` with these arguments."""

    def record_target_pass(self, num_nodes: int, seconds: float) -> None:  # noqa: B027
        """Is told the host's time in the target's pass over a draft. Only on a CPU is that the time of the pass."""

    @abstractmethod
    def plan(self, batch: Batch) -> DraftPlan:
        """Decides, on the host, which drafters run and how much they draft."""

    @abstractmethod
    def draft(self, inputs: RoundInputs, plan: DraftPlan) -> tuple[Draft, Any]:
        """Carries out the plan on the device. Returns the draft, and any tensors for `record_results` to learn from.

        This is captured in the round's graph, so it reads no tensor on the host unless `target.reads_are_free`.
        """

    @abstractmethod
    def record_results(self, batch: Batch, plan: DraftPlan, results: list[VerifyResult], feedback: Any) -> None:
        """Learns from the round. `feedback` has come from the device. The sequences do not have the new tokens yet."""

    def finish(self, sequence: Sequence) -> None:
        """Forgets a sequence that has finished, been cancelled or failed."""
        for proposer in self.proposers:
            proposer.finish(sequence)

    def reset(self) -> None:  # noqa: B027
        """Forgets what was learnt from earlier requests."""

"""Defines the interface between the decode loop and a draft policy."""

from abc import ABC, abstractmethod
from collections import abc

from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.target.runner import ModelRunner


class DraftPolicy(ABC):
    """Decides what the target verifies in each round, and runs the drafters to get it.

    The decoder calls `start` once for a set of requests, and then `draft` and `record_results` in every round.
    """

    def __init__(self, target: ModelRunner, proposers: list[Proposer]) -> None:
        self.target = target
        self.proposers = proposers  # `Sequence.drafter_states` is in the same order

    def start(self, requests: abc.Sequence[Request], verification_budget: int | None) -> None:  # noqa: B027
        """Prepares for a call of `Decoder.run` with these arguments."""

    @abstractmethod
    def draft(self, sequences: list[Sequence]) -> list[Draft]:
        """Returns a draft for each sequence, no deeper than its `max_draft_depth`. It may be the anchor token alone."""

    def record_results(self, results: list[VerifyResult]) -> None:  # noqa: B027
        """Learns from the verification of the last drafts. The sequences do not have the new tokens yet."""

    def reset(self) -> None:  # noqa: B027
        """Forgets what was learnt from earlier requests."""

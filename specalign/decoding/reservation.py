"""Sizes the caches of a decoder's target and drafters, and drops the decoder's graphs whenever one of them moves."""

from collections import abc
from typing import NamedTuple

from specalign.decoding.policies.base import DraftPolicy
from specalign.decoding.request import Request
from specalign.decoding.sequence import Sequence
from specalign.kernels.graphs import Graphs
from specalign.target.cache import SlotCache
from specalign.target.runner import ModelRunner

# Room for this much of each answer is reserved at once. A caller may allow far more tokens than any answer takes.
_FIRST_ANSWER_TOKENS = 1024


class _Need(NamedTuple):
    cache: SlotCache
    capacity: int
    max_pass_tokens: int  # that recurrent layers must be able to roll back


class CacheReservation:
    """Keeps room in every slot for the longest sequence and a round's drafts.

    A cache is shared with other decoders, and keeps its memory from call to call, so that graphs can be reused.
    """

    def __init__(self, target: ModelRunner, policy: DraftPolicy, graphs: Graphs) -> None:
        self._target = target
        self._policy = policy
        self._graphs = graphs
        self._length = 0  # of the longest sequence that there is room for
        self._max_length = 0  # that any sequence of this call can reach
        self._versions: list[int] = []  # of the caches on which the graphs were captured

    def start(self, requests: abc.Sequence[Request], num_slots: int, context_length: int) -> None:
        """Makes room for a new set of requests."""
        longest_prompt = max(len(request.prompt) for request in requests)
        longest_sequence = max(len(request.prompt) + request.max_new_tokens for request in requests)
        self._max_length = min(longest_sequence, context_length)
        self._length = min(self._max_length, longest_prompt + _FIRST_ANSWER_TOKENS)

        for need in self._needs():
            need.cache.prepare(num_slots, need.capacity, need.max_pass_tokens)
        self._drop_stale_graphs()

    def extend(self, sequences: list[Sequence]) -> None:
        """Doubles the room if a sequence has outgrown it, so that graphs are captured again only a few times."""
        if max(len(sequence.token_ids) for sequence in sequences) <= self._length:
            return

        self._length = min(self._max_length, 2 * self._length)
        for need in self._needs():
            need.cache.grow(need.capacity)
        self._drop_stale_graphs()

    def release(self) -> None:
        for need in self._needs():
            need.cache.release()

    def _needs(self) -> list[_Need]:
        shape = self._policy.largest_shape
        max_pass_tokens = 1 + shape.num_nodes if self._target.is_recurrent else 1
        needs = [_Need(self._target.cache, self._length + shape.num_nodes, max_pass_tokens)]
        for drafter in self._policy.drafters:
            if (cache := drafter.proposer.cache) is not None:
                needs.append(_Need(cache, drafter.capacity_for(self._length, shape), drafter.max_pass_tokens(shape)))
        return needs

    def _drop_stale_graphs(self) -> None:
        versions = [need.cache.version for need in self._needs()]
        if versions != self._versions:
            self._graphs.clear()
            self._versions = versions

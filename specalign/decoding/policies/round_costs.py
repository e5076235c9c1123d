"""Converts time into tokens, so that the cost of drafting and verifying can be compared with the expected gain.

The cost of some work, in tokens, is what a sequence would generate in the same time at its recent throughput. Doing
only the work that is expected to gain more tokens than it costs maximises tokens per second over many rounds.
"""

from dataclasses import dataclass

from specalign.decoding.batch import Batch
from specalign.decoding.policies.cost_model import TargetCost
from specalign.decoding.shapes import LARGEST_TREE

# A level or a tree node must be expected to gain more tokens than this, however cheap it looks.
MIN_EXPECTED_TOKENS = 0.02

# The time of a forward pass rises in jumps, so the cost of one more node is averaged over up to this many.
_SMOOTHING_NODES = 8
MAX_COSTED_NODES = LARGEST_TREE.num_nodes + _SMOOTHING_NODES


@dataclass(frozen=True)
class RoundCosts:
    """Gives the cost of verifying drafted tokens (nodes) in the current round. Node counts are for each sequence."""

    target_seconds: list[float]  # entry n is the time of the target's forward pass with n nodes
    tokens_per_second: float  # the recent throughput of one sequence
    batch_size: int = 1

    @classmethod
    def estimate(cls, target_cost: TargetCost, batch: Batch, speedup: float) -> "RoundCosts":
        """Estimates the costs for a batch that is decoding `speedup` times as fast as plain decoding."""
        context_lengths = [len(sequence.token_ids) for sequence in batch.sequences]
        context_lengths += [batch.shared_prefix_length] * len(batch.padding_slots)
        target_seconds = target_cost.seconds_by_num_nodes(context_lengths, MAX_COSTED_NODES)
        return cls(target_seconds, tokens_per_second=speedup / target_seconds[0], batch_size=batch.size)

    def with_target_seconds(self, target_seconds: list[float]) -> "RoundCosts":
        """Returns the costs with other times for the target's passes, at the same speedup."""
        speedup = self.tokens_per_second * self.plain_step_seconds
        return RoundCosts(target_seconds, speedup / target_seconds[0], self.batch_size)

    @property
    def plain_step_seconds(self) -> float:
        """Returns the time of a round with no drafts."""
        return self.target_seconds[0]

    @property
    def mean_seconds_per_early_node(self) -> float:
        """Returns the mean time that each of the first few nodes adds to the forward pass."""
        return (self.target_seconds[_SMOOTHING_NODES] - self.plain_step_seconds) / _SMOOTHING_NODES

    def verification_cost(self, num_nodes: int, num_extra: int) -> float:
        """Returns the cost, in tokens, of verifying `num_extra` nodes in addition to `num_nodes`."""
        # Beyond the end of the table, its last entries stand in.
        num_nodes = min(num_nodes, len(self.target_seconds) - 1 - num_extra)
        extra_seconds = self.target_seconds[num_nodes + num_extra] - self.target_seconds[num_nodes]
        return self.tokens_per_second * extra_seconds

    def mean_node_cost(self, num_nodes: int) -> float:
        """Returns the mean cost, in tokens, of each of the next few nodes after `num_nodes`."""
        return self.verification_cost(num_nodes, _SMOOTHING_NODES) / _SMOOTHING_NODES

    def min_node_cost(self, num_nodes: int) -> float:
        """Returns the lowest cost per node, in tokens, of adding between one and a few nodes to `num_nodes`."""
        return min(
            self.verification_cost(num_nodes, num_extra) / num_extra for num_extra in range(1, _SMOOTHING_NODES + 1)
        )

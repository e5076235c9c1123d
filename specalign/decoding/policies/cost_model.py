"""Models how many seconds the target and the drafters take on this machine.

`cost_measurement.py` measures the numbers, and `cost_files.py` stores them. The field names of `PassCost` and
`DraftCost` are the keys in those files.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PassCost:
    """Models the time of one forward pass of the target, from its number of tokens and their context lengths."""

    sizes: list[int]  # the numbers of tokens that were timed, ascending
    seconds: list[float]  # the time for each of `sizes`, with an almost empty KV cache
    per_context: float = 0.0  # extra seconds for each token in the KV cache
    per_pair: float = 0.0  # extra seconds for each pair of a cached token and a new token that attends to it

    def seconds_by_num_nodes(self, context_lengths: Sequence[int], max_nodes: int) -> list[float]:
        """Returns the time of a batch's forward pass with 0, 1, ... `max_nodes` drafted tokens in all."""
        batch_size = len(context_lengths)
        # Each sequence also has its anchor token in the pass.
        num_tokens = batch_size + np.arange(max_nodes + 1)

        # The time is interpolated between the measured sizes, and follows their overall slope beyond the largest.
        slope = (self.seconds[-1] - self.seconds[0]) / max(1, self.sizes[-1] - self.sizes[0])
        num_tokens_beyond = np.maximum(num_tokens - self.sizes[-1], 0)
        seconds_without_context = np.interp(num_tokens, self.sizes, self.seconds) + slope * num_tokens_beyond

        seconds_per_cached_token = self.per_context + self.per_pair * num_tokens / batch_size
        return (seconds_without_context + sum(context_lengths) * seconds_per_cached_token).tolist()


@dataclass(frozen=True)
class DraftCost:
    """Models the time of one drafter's draft for one sequence."""

    first: float  # seconds for the first level
    step: float  # seconds for each further level
    token: float  # seconds to catch up on one token that it did not draft

    def per_sequence(self, batch_size: int) -> "DraftCost":
        """Returns the cost for each sequence when the drafter runs `batch_size` sequences in shared forward passes.

        Each sequence after the first is taken to add one token's time to a pass.
        """
        extra_seconds = (batch_size - 1) * self.token
        return DraftCost(
            first=min(self.first, (self.first + extra_seconds) / batch_size),
            step=min(self.step, (self.step + extra_seconds) / batch_size),
            token=self.token,
        )


@dataclass(frozen=True)
class CostModel:
    """Holds all the timings that the adaptive policy uses."""

    target: PassCost
    drafters: Sequence[DraftCost] = ()  # in the order of the policy's proposers

"""Models how many seconds the target and the drafters take on this machine.

`cost_measurement.py` measures the numbers, and `cost_files.py` stores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TargetCost:
    """Models the time of one forward pass of the target, from its number of tokens and their context lengths."""

    token_counts: list[int]  # the numbers of tokens that were timed, ascending
    seconds: list[float]  # the time for each of `token_counts`, with an almost empty KV cache
    seconds_per_cached_token: float = 0.0  # added by each token in the KV cache
    seconds_per_attended_pair: float = 0.0  # added by each pair of a cached token and a new token

    def seconds_by_num_nodes(self, context_lengths: Sequence[int], max_nodes: int) -> list[float]:
        """Returns the time of a batch's forward pass with 0, 1, ... `max_nodes` drafted tokens in all."""
        batch_size = len(context_lengths)
        # Each sequence also has its anchor token in the pass.
        num_tokens = batch_size + np.arange(max_nodes + 1)

        # The time is interpolated between the measured sizes, and follows their overall slope beyond the largest.
        slope = (self.seconds[-1] - self.seconds[0]) / max(1, self.token_counts[-1] - self.token_counts[0])
        num_tokens_beyond = np.maximum(num_tokens - self.token_counts[-1], 0)
        seconds_without_context = np.interp(num_tokens, self.token_counts, self.seconds) + slope * num_tokens_beyond

        context_seconds_per_token = (
            self.seconds_per_cached_token + self.seconds_per_attended_pair * num_tokens / batch_size
        )
        return (seconds_without_context + sum(context_lengths) * context_seconds_per_token).tolist()


@dataclass(frozen=True)
class DraftCost:
    """Models the time of one drafter's draft for one sequence."""

    first_level_seconds: float  # to draft the first level
    next_level_seconds: float  # to draft each further level
    catch_up_seconds: float  # to run on one token that was generated without it

    def per_sequence(self, batch_size: int) -> "DraftCost":
        """Returns the cost for each sequence when the drafter runs `batch_size` sequences in shared forward passes.

        Each sequence after the first is taken to add one token's time to a pass.
        """
        extra_seconds = (batch_size - 1) * self.catch_up_seconds
        return DraftCost(
            first_level_seconds=min(self.first_level_seconds, (self.first_level_seconds + extra_seconds) / batch_size),
            next_level_seconds=min(self.next_level_seconds, (self.next_level_seconds + extra_seconds) / batch_size),
            catch_up_seconds=self.catch_up_seconds,
        )


@dataclass(frozen=True)
class CostModel:
    """Holds all the timings that the adaptive policy uses."""

    target: TargetCost
    drafters: Sequence[DraftCost] = ()  # in the order of the policy's proposers

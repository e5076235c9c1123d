"""Models how many seconds the target and the drafters take on this machine.

`cost_measurement.py` measures the numbers, and `cost_files.py` stores them.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specalign.decoding.shapes import MAX_BRANCHING, DraftShape


@dataclass(frozen=True)
class TargetCost:
    """Models the time of one forward pass of the target, from its number of tokens and their context lengths."""

    token_counts: list[int]  # the numbers of tokens that were timed, ascending
    seconds: list[float]  # the time for each of `token_counts`, with an almost empty KV cache
    seconds_per_cached_token: float = 0.0  # added by each token in the KV cache
    seconds_per_attended_pair: float = 0.0  # added by each pair of a cached token and a new token

    def seconds_by_num_nodes(self, context_lengths: Sequence[int], max_nodes: int) -> list[float]:
        """Returns the time of a batch's forward pass with 0, 1, ... `max_nodes` drafted tokens for each sequence."""
        batch_size = len(context_lengths)
        # Each sequence also has its anchor token in the pass.
        num_tokens = batch_size * np.arange(1, max_nodes + 2)

        # The time is interpolated between the measured sizes, and follows their last slope beyond the largest.
        # That slope is taken from half the largest size on, since two neighbouring timings differ mostly by noise.
        half = max(0, bisect.bisect_right(self.token_counts, self.token_counts[-1] // 2) - 1)
        slope = (self.seconds[-1] - self.seconds[half]) / max(1, self.token_counts[-1] - self.token_counts[half])
        num_tokens_beyond = np.maximum(num_tokens - self.token_counts[-1], 0)
        seconds_without_context = np.interp(num_tokens, self.token_counts, self.seconds) + slope * num_tokens_beyond

        context_seconds_per_token = (
            self.seconds_per_cached_token + self.seconds_per_attended_pair * num_tokens / batch_size
        )
        return (seconds_without_context + sum(context_lengths) * context_seconds_per_token).tolist()


@dataclass(frozen=True)
class DraftCost:
    """Models the time of one drafter's draft. The first three fields are for a single sequence."""

    first_level_seconds: float  # to draft the first level
    next_level_seconds: float  # to draft each further level
    catch_up_seconds: float  # to run on one token that was generated without it
    extra_row_share: float = 0.0  # the fraction of a level's time that each further sequence or tree node adds

    def level_seconds(self, num_rows: float) -> float:
        """Returns the time of a level after the first, which expands this many nodes in the whole batch."""
        return self.next_level_seconds * (1 + self.extra_row_share * (num_rows - 1))

    def seconds(self, shape: DraftShape, batch_size: int) -> float:
        """Returns the time to draft this shape for a batch."""
        first_level = self.first_level_seconds * (1 + self.extra_row_share * (batch_size - 1))
        # A tree expands fewer nodes the deeper it gets. This is their mean number.
        num_expanded = min(MAX_BRANCHING, shape.num_nodes - shape.depth / 2) if shape.is_tree else 1
        return first_level + (shape.depth - 1) * self.level_seconds(batch_size * num_expanded)


@dataclass(frozen=True)
class CostModel:
    """Holds all the timings that the adaptive policy uses."""

    target: TargetCost
    drafters: Sequence[DraftCost] = ()  # in the order of the policy's proposers

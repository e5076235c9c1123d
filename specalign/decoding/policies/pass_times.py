"""Corrects the target's stored timings from the passes that a CPU runs while it decodes a single sequence.

Small passes wait for memory, and large ones for arithmetic. On a shared machine those two speeds change separately, so
timings from another moment can put the best draft size in the wrong place.
"""

import math
from collections.abc import Sequence

import numpy as np

from specalign.decoding.policies.round_costs import MAX_COSTED_NODES

_DECAY = 0.98  # the fraction of its weight that a pass keeps with each later one
_PRIOR_PASSES = 1.0  # how many passes of one size are worth as much as the mean over all sizes
# A pass that was interrupted counts as only this far from what was expected.
_MAX_LOG_SURPRISE = math.log(1.3)
# An untried size below the usual one is taken to be this much faster. Otherwise a time that is too high would stay.
_EXPLORATION_LOG_RATIO = math.log(0.85)


class PassTimeCorrection:
    """Tracks, for each number of nodes, the recent log ratio of a pass's time to its stored time."""

    def __init__(self) -> None:
        self._weights = np.zeros(MAX_COSTED_NODES + 1)
        self._weighted_sums = np.zeros(MAX_COSTED_NODES + 1)
        self._log_ratios = np.zeros(MAX_COSTED_NODES + 1)

    def corrected(self, stored_seconds: Sequence[float]) -> list[float]:
        """Takes and returns the time of the coming pass with 0, 1, ... `MAX_COSTED_NODES` nodes."""
        log_ratios = self._log_ratios.copy()
        smaller = slice(self._weights.argmax())
        log_ratios[smaller] += _EXPLORATION_LOG_RATIO * np.exp(-self._weights[smaller])
        seconds = np.exp(log_ratios) * stored_seconds
        # A pass cannot really be slower than a larger one.
        return np.minimum.accumulate(seconds[::-1])[::-1].tolist()

    def record(self, num_nodes: int, seconds: float, stored_seconds: float) -> None:
        """Records the time of a pass, and what the stored timings gave for it."""
        expected = self._log_ratios[num_nodes]
        log_ratio = math.log(max(seconds, 1e-9) / stored_seconds)
        bounded = min(max(log_ratio, expected - _MAX_LOG_SURPRISE), expected + _MAX_LOG_SURPRISE)

        self._weights *= _DECAY
        self._weighted_sums *= _DECAY
        self._weights[num_nodes] += 1
        self._weighted_sums[num_nodes] += bounded

        # A size that has not run lately follows the others.
        mean = self._weighted_sums.sum() / (self._weights.sum() + _PRIOR_PASSES)
        self._log_ratios = (self._weighted_sums + _PRIOR_PASSES * mean) / (self._weights + _PRIOR_PASSES)

"""Learns, while decoding, how a drafter's confidence maps to the probability that its token is accepted."""

import math
from collections.abc import Sequence

from torch import Tensor

# The Kalman filter's covariances, for the slope, the offset and the deep offset in that order. The first says how
# uncertain the weights are at the start. The second says how fast they may drift, which keeps the filter adapting.
_PRIOR_COVARIANCE = ((0.1, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 0.2))
_DRIFT_VARIANCES = (1e-4, 2e-3, 2e-4)

# A floor on an outcome's variance, p(1 - p), so that one surprising outcome cannot move the weights far.
_MIN_OUTCOME_VARIANCE = 0.03
# A floor on the slope, so that a higher confidence always means a higher acceptance probability.
_MIN_SLOPE = 0.1
# Bounds that keep the log-odds finite.
_MIN_CONFIDENCE = 0.001
_MAX_CONFIDENCE = 0.999
_MAX_LOG_ODDS = 20.0


class Calibration:
    """Maps confidence to acceptance probability by a logistic regression, which a Kalman filter updates online.

        logit(acceptance probability) = slope * logit(confidence) + offset + deep offset * is_deep

    A node is deep if it is below the first level of its draft. The default weights return the confidence unchanged.
    """

    def __init__(self, slope: float = 1.0, offset: float = 0.0) -> None:
        self.weights = [slope, offset, 0.0]
        self._covariance = [list(row) for row in _PRIOR_COVARIANCE]

    def acceptance_probability(self, confidence: float, is_deep: bool) -> float:
        """Returns the probability that a node is accepted, given that its parent is."""
        slope, offset, deep_offset = self.weights
        log_odds = slope * _logit(confidence) + offset
        if is_deep:
            log_odds += deep_offset
        log_odds = max(-_MAX_LOG_ODDS, min(_MAX_LOG_ODDS, log_odds))
        return 1 / (1 + math.exp(-log_odds))

    def update(self, confidence: float, is_deep: bool, is_accepted: bool) -> None:
        """Takes one step of the Kalman filter, from the outcome of a node whose parent was accepted."""
        predicted = self.acceptance_probability(confidence, is_deep)
        inputs = (_logit(confidence), 1.0, float(is_deep))
        variance = max(predicted * (1 - predicted), _MIN_OUTCOME_VARIANCE)

        # This runs for every child on the accepted path. On three numbers, NumPy's calls would take most of its time.
        direction = [_dot(row, inputs) for row in self._covariance]
        denominator = 1 + variance * _dot(inputs, direction)
        gain = [value / denominator for value in direction]
        for index, row in enumerate(self._covariance):
            for column, value in enumerate(direction):
                row[column] -= variance * gain[index] * value
            # The drift is scaled by the variance, relative to its maximum of 1/4.
            row[index] += variance * 4 * _DRIFT_VARIANCES[index]

        error = is_accepted - predicted
        slope, offset, deep_offset = (weight + step * error for weight, step in zip(self.weights, gain, strict=True))
        self.weights = [max(slope, _MIN_SLOPE), offset, deep_offset]


def acceptance_probabilities(confidences: Tensor, is_deep: Tensor | bool, weights: Tensor) -> Tensor:
    """Does `Calibration.acceptance_probability` on the device. `weights` [..., 3] broadcasts over the confidences."""
    slope, offset, deep_offset = weights.unbind(-1)
    bounded = confidences.nan_to_num().clamp(_MIN_CONFIDENCE, _MAX_CONFIDENCE)
    # On a CPU, `torch.logit` would wake the thread pool for these few numbers.
    log_odds = (bounded / (1 - bounded)).log()
    return (slope * log_odds + offset + deep_offset * is_deep).sigmoid()


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return left[0] * right[0] + left[1] * right[1] + left[2] * right[2]


def _logit(confidence: float) -> float:
    # NaN, from a drafter that overflows, fails the comparison and so becomes the minimum.
    bounded = min(confidence, _MAX_CONFIDENCE) if confidence > _MIN_CONFIDENCE else _MIN_CONFIDENCE
    return math.log(bounded / (1 - bounded))

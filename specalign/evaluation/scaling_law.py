"""Extrapolates accepted length to more data, by a power law in the odds that a drafted token is accepted.

A chain of k whose tokens are each accepted with probability p has the accepted length 1 + p + ... + p^k. The law is
that p / (1 - p) grows as a power of the tokens trained on, so no forecast exceeds k + 1.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LOG_ODDS = np.linspace(-5, 7, 1201)  # the law is evaluated by interpolating on this grid


def extrapolate(accepted_length: float, chain_length: int, exponent: float, factor: float) -> float:
    """Returns the accepted length with `factor` times the tokens."""
    lengths = _accepted_lengths(chain_length)
    log_odds = np.interp(accepted_length, lengths, _LOG_ODDS) + exponent * math.log(factor)
    return float(np.interp(log_odds, _LOG_ODDS, lengths))


def fit_exponent(tokens: Sequence[float], accepted_lengths: Sequence[float], chain_length: int) -> float:
    """Fits the law to a learning curve by least squares. A curve that falls gives 0."""
    log_odds = np.interp(accepted_lengths, _accepted_lengths(chain_length), _LOG_ODDS)
    slope, _ = np.polyfit(np.log(tokens), log_odds, deg=1)
    return max(0.0, float(slope))


def _accepted_lengths(chain_length: int) -> NDArray:
    """Returns the accepted length at each of `_LOG_ODDS`."""
    accepted = 1 / (1 + np.exp(-_LOG_ODDS))
    return (1 - accepted ** (chain_length + 1)) / (1 - accepted)

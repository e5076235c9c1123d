"""Chooses how many drafted nodes the target verifies. Every sequence of a batch gets the same number: its likeliest.

Each function takes `expected_tokens`, whose entry k is the batch's mean gain from verifying its k-th likeliest node.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from specalign.decoding.policies.round_costs import MIN_EXPECTED_TOKENS, RoundCosts


def count_with_best_net_gain(expected_tokens: Sequence[float], costs: RoundCosts, counts: Iterable[int]) -> int:
    """Returns the one of `counts`, or 0, that maximises the expected tokens less the cost of verifying."""
    gains = [gain if gain > MIN_EXPECTED_TOKENS else 0.0 for gain in expected_tokens]
    total_gains = list(accumulate(gains, initial=0.0))  # entry n is for the first n nodes

    def net_gain(count: int) -> float:
        return total_gains[min(count, len(gains))] - costs.verification_cost(0, num_extra=count)

    return max([0, *counts], key=net_gain)


def count_until_first_unprofitable(expected_tokens: Sequence[float], costs: RoundCosts) -> int:
    """Returns the number of a sampled chain's tokens before the first one that is not worth its cost.

    Rejection sampling is exact only if the decision to verify a sampled token does not depend on which token was drawn.
    Later confidences reveal what was drawn, so tokens are decided from left to right, without looking at those. That
    rules out searching for the best total.

    The first token always counts, since the calibration learns nothing from a sampled chain that is not verified.
    """
    for count, gain in enumerate(expected_tokens):
        if count > 0 and gain <= costs.min_node_cost(count):
            return count
    return len(expected_tokens)

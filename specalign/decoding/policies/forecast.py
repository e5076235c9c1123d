"""Predicts the best size of a draft before it is drafted, from how often the drafter was accepted in earlier rounds."""

from typing import NamedTuple

import numpy as np

from specalign.decoding.batch import bucket
from specalign.decoding.policies.cost_model import DraftCost
from specalign.decoding.policies.round_costs import RoundCosts
from specalign.decoding.shapes import LARGEST_TREE, MAX_BRANCHING, DraftShape

# The depths and the numbers of nodes that are considered. They are few, since each pair may need a graph.
SIZES = sorted({bucket(size) for size in range(1, LARGEST_TREE.num_nodes + 1)})

# The assumed probability that a node's first, second, third... child is accepted, and how many trials that is worth.
# Old trials lose their weight, so a drafter that is not used returns to this estimate, and is then tried again.
_PRIOR_ACCEPTANCE = np.array([0.7, *(0.1 / np.arange(1, MAX_BRANCHING) ** 1.5)])
_PRIOR_TRIALS = 2.0
_DECAY = 0.98

# The size changes only for a gain of at least this many tokens a round, so that few graphs are captured.
_MIN_GAIN_TO_CHANGE = 0.02

# The first forecasts come closer together than this, since the counts then change fastest.
_MAX_ROUNDS_BETWEEN_FORECASTS = 8


class Forecast(NamedTuple):
    """Holds the shape that is expected to pay best, and what each of its nodes is expected to gain, likeliest first."""

    shape: DraftShape
    expected_tokens: list[float]
    net_gain: float  # tokens for each sequence, less the cost of drafting and verifying


class DraftForecaster:
    """Counts how often one drafter's children of each rank are accepted, and chooses its draft's shape from that."""

    def __init__(self) -> None:
        # Each is [the first level or a deeper one, ranks].
        self._trials = np.zeros((2, MAX_BRANCHING))
        self._hits = np.zeros((2, MAX_BRANCHING))

        self._last: Forecast | None = None
        self._last_limits: object = None
        self._num_forecasts = 0
        self._num_rounds_since = 0

    def record(self, num_children: int, accepted_rank: int | None, is_deep: bool) -> None:
        """Records which child of an accepted node was accepted, if any. Rank 0 has the highest confidence."""
        self._trials[int(is_deep), :num_children] += 1
        if accepted_rank is not None and accepted_rank < MAX_BRANCHING:
            self._hits[int(is_deep), accepted_rank] += 1

    def forecast(self, costs: RoundCosts, draft_cost: DraftCost, largest: DraftShape) -> Forecast:
        """Returns the best shape within `largest` for a batch. Call it in each round in which the drafter may run."""
        limits = (costs.batch_size, largest)
        self._num_rounds_since += 1
        is_recent = self._num_rounds_since < min(self._num_forecasts, _MAX_ROUNDS_BETWEEN_FORECASTS)
        if self._last is not None and limits == self._last_limits and is_recent:
            return self._last

        self._trials *= _DECAY**self._num_rounds_since
        self._hits *= _DECAY**self._num_rounds_since

        options = self._options(costs, draft_cost, largest)
        best = max(options, key=lambda option: option.net_gain)
        same_as_last = next((option for option in options if self._last and option.shape == self._last.shape), None)
        if same_as_last and same_as_last.net_gain > max(0.0, best.net_gain - _MIN_GAIN_TO_CHANGE):
            best = same_as_last

        self._last = best
        self._last_limits = limits
        self._num_forecasts += 1
        self._num_rounds_since = 0
        return best

    def _options(self, costs: RoundCosts, draft_cost: DraftCost, largest: DraftShape) -> list[Forecast]:
        """Values each shape as the best fixed tree of that size would do, which a dynamic tree can only beat."""
        acceptance = (self._hits + _PRIOR_TRIALS * _PRIOR_ACCEPTANCE) / (self._trials + _PRIOR_TRIALS)
        # A later child is drafted only when it is likely, which flatters its count.
        acceptance = np.minimum.accumulate(acceptance, axis=1)
        acceptance /= np.maximum(1.0, acceptance.sum(1, keepdims=True))

        options = []
        chain: list[float] = []
        level = np.ones(1)  # the path probabilities of the likeliest nodes at this depth
        tree = np.zeros(0)  # and at any depth so far
        for depth in range(1, largest.depth + 1):
            level = -np.sort(-np.outer(level, acceptance[int(depth > 1)]), axis=None)[:MAX_BRANCHING]
            tree = -np.sort(-np.concatenate([tree, level]))[: largest.num_nodes]
            chain.append(float(level[0]))
            if depth > 1 and chain[-1] < _MIN_GAIN_TO_CHANGE:
                break
            if depth not in SIZES and depth < largest.depth:
                continue

            options.append(_value(DraftShape.chain(depth), chain.copy(), costs, draft_cost))
            if largest.is_tree:
                for num_nodes in (size for size in SIZES if depth < size <= len(tree)):
                    options.append(_value(DraftShape(depth, num_nodes), tree[:num_nodes].tolist(), costs, draft_cost))
        return options


def _value(shape: DraftShape, expected_tokens: list[float], costs: RoundCosts, draft_cost: DraftCost) -> Forecast:
    drafting_cost = draft_cost.seconds(shape, costs.batch_size) * costs.tokens_per_second
    verification_cost = costs.verification_cost(0, num_extra=shape.num_nodes)
    return Forecast(shape, expected_tokens, net_gain=sum(expected_tokens) - drafting_cost - verification_cost)

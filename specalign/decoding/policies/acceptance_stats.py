"""Estimates the probability that each node of a draft tree is accepted, from the outcomes of earlier rounds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from specalign.decoding.draft_tree import DraftTree, NodeSource
from specalign.decoding.policies.calibration import Calibration
from specalign.decoding.policies.forecast import DraftForecaster

# What `mean_best_acceptance` returns before anything has been drafted.
_INITIAL_BEST_ACCEPTANCE = 0.7
# That moving average keeps this fraction of its value at each update.
_DECAY = 0.95


class CalibrationKey(NamedTuple):
    """Identifies the draft trees whose confidences mean the same, and which therefore share their statistics."""

    drafter_index: int | None  # None for a tree from lookup alone
    is_greedy: bool
    merges_lookup: bool  # the drafter's tree was merged with lookup's


class AcceptanceStats:
    """Keeps a `Calibration` for each key and node source, and a `DraftForecaster` for each drafter."""

    def __init__(self, greedy_calibrations: Sequence[tuple[float, float]] = ()) -> None:
        """`greedy_calibrations` has each drafter's first slope and offset for greedy decoding."""
        self._calibrations: dict[tuple[CalibrationKey, NodeSource], Calibration] = defaultdict(Calibration)
        for index, (slope, offset) in enumerate(greedy_calibrations):
            for merges_lookup in (False, True):
                key = CalibrationKey(index, is_greedy=True, merges_lookup=merges_lookup)
                self._calibrations[key, NodeSource.DRAFTER] = Calibration(slope, offset)

        self._mean_best_acceptance: dict[CalibrationKey, float] = {}
        self._forecasters: dict[tuple[int, bool], DraftForecaster] = defaultdict(DraftForecaster)

    def calibration(self, key: CalibrationKey, source: NodeSource) -> Calibration:
        return self._calibrations[key, source]

    def weights(self, key: CalibrationKey) -> list[list[float]]:
        """Returns the weights of the calibration of each `NodeSource`, for use on the device."""
        return [self.calibration(key, source).weights for source in NodeSource]

    def forecaster(self, drafter_index: int, is_greedy: bool) -> DraftForecaster:
        return self._forecasters[drafter_index, is_greedy]

    def set_path_probabilities(self, tree: DraftTree, key: CalibrationKey) -> None:
        """Sets each node's `path_probability`: the product of the acceptance probabilities from the root to it."""
        drafted_nodes = tree[1:]
        probabilities = []
        total_by_parent: dict[int, float] = defaultdict(float)
        for node in drafted_nodes:
            calibration = self.calibration(key, node.source)
            probability = calibration.acceptance_probability(node.confidence, is_deep=node.parent > 0)
            probabilities.append(probability)
            total_by_parent[node.parent] += probability

        for node, probability in zip(drafted_nodes, probabilities, strict=True):
            # At most one child of a node is accepted, so siblings are scaled down if their probabilities sum above 1.
            normaliser = max(1.0, total_by_parent[node.parent])
            node.path_probability = tree[node.parent].path_probability * probability / normaliser

    def record_outcome(self, tree: DraftTree, key: CalibrationKey, generated_tokens: list[int]) -> None:
        """Updates the calibrations and the forecast from the tokens that a round generated.

        It follows those tokens down the tree. At each node on the way, the child with the next token counts as accepted
        and the other children as rejected, whether or not they were verified.
        """
        parent = 0
        for token in generated_tokens:
            children = [index for index, node in enumerate(tree) if node.parent == parent]
            for index in children:
                node = tree[index]
                calibration = self.calibration(key, node.source)
                calibration.update(node.confidence, is_deep=parent > 0, is_accepted=node.token == token)

            if key.drafter_index is not None:
                drafted = [tree[index] for index in children if tree[index].source != NodeSource.LOOKUP]
                ranked_tokens = [node.token for node in sorted(drafted, key=lambda node: -node.confidence)]
                accepted_rank = ranked_tokens.index(token) if token in ranked_tokens else None
                self.forecaster(key.drafter_index, key.is_greedy).record(
                    len(drafted), accepted_rank, is_deep=parent > 0
                )

            matching_children = [index for index in children if tree[index].token == token]
            if not matching_children:
                break
            parent = matching_children[0]

    def mean_best_acceptance(self, key: CalibrationKey) -> float:
        """Returns the recent mean acceptance probability of a level's best node, to predict levels not yet drafted."""
        return self._mean_best_acceptance.get(key, _INITIAL_BEST_ACCEPTANCE)

    def record_best_acceptance(self, key: CalibrationKey, probability: float) -> None:
        """Adds one drafted level to `mean_best_acceptance`."""
        mean = self.mean_best_acceptance(key)
        self._mean_best_acceptance[key] = mean + (1 - _DECAY) * (probability - mean)

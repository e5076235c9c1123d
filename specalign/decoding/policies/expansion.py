"""Decides, while a drafter is running, whether its draft grows by another level."""

from specalign.decoding.policies.calibration import Calibration
from specalign.decoding.policies.round_costs import MIN_EXPECTED_TOKENS, RoundCosts
from specalign.decoding.shapes import MAX_BRANCHING

# A level that does not pay for itself is still drafted if this many levels together would.
_MAX_LOOKAHEAD_LEVELS = 3


class CostAwareExpansion:
    """Grows one draft while further levels are expected to gain more tokens than drafting and verifying them costs.

    It is an `ExpansionPolicy`: the drafter calls it after each level, and it returns the nodes to expand.
    """

    def __init__(
        self,
        costs: RoundCosts,
        num_other_nodes: int,
        level_seconds: float,
        calibration: Calibration,
        mean_best_acceptance: float,
    ) -> None:
        """`num_other_nodes` is the number of nodes that the batch's other sequences are expected to have verified."""
        self._costs = costs
        self._level_seconds = level_seconds  # the drafter's time for one more level
        self._calibration = calibration
        self._mean_best_acceptance = mean_best_acceptance  # assumed for every level that is not yet drafted

        self._num_nodes = num_other_nodes  # expected in the target's forward pass; this draft's are added as it grows
        self._parent_probabilities = [1.0]  # the path probabilities of the nodes last expanded, at first the root

        # The adaptive policy reads these once the draft is complete.
        self.num_expansions = 0  # levels drafted after the first
        self.best_acceptance_by_level: list[float] = []  # the acceptance probability of the best parent's best child

    def __call__(self, confidences: list[list[float]]) -> list[int]:
        """Takes the newest level's confidences, as [parents][children], and returns the flat indices to expand."""
        path_probabilities = self._score_level(confidences)
        ranked = sorted(range(len(path_probabilities)), key=lambda index: -path_probabilities[index])
        best, *others = ranked[:MAX_BRANCHING]

        # A node that is worth verifying is added to `_num_nodes`. It is expanded if its best child is likely to be
        # worth verifying too. The level's best node is always added and expanded.
        node_cost = max(MIN_EXPECTED_TOKENS, self._costs.mean_node_cost(self._num_nodes))
        self._num_nodes += 1 + sum(path_probabilities[index] > node_cost for index in others)
        expanded = [best]
        expanded += [index for index in others if path_probabilities[index] * self._mean_best_acceptance > node_cost]
        self._parent_probabilities = [path_probabilities[index] for index in expanded]

        if not self._is_worth_expanding():
            return []
        self.num_expansions += 1
        return expanded

    def _score_level(self, confidences: list[list[float]]) -> list[float]:
        """Returns the path probability of each node of the newest level, and records the level's best acceptance."""
        is_deep = self.num_expansions > 0
        acceptance_by_parent = [
            [self._calibration.acceptance_probability(confidence, is_deep) for confidence in children]
            for children in confidences
        ]
        self.best_acceptance_by_level.append(max(acceptance_by_parent[0]))

        path_probabilities = []
        for parent_probability, children in zip(self._parent_probabilities, acceptance_by_parent, strict=True):
            path_probabilities += [parent_probability * acceptance for acceptance in children]
        return path_probabilities

    def _is_worth_expanding(self) -> bool:
        """Says whether the next level, or the next few together, are expected to gain more tokens than they cost."""
        probability_of_reaching_level = sum(self._parent_probabilities)
        expected_tokens = 0.0
        for num_levels in range(1, _MAX_LOOKAHEAD_LEVELS + 1):
            expected_tokens += probability_of_reaching_level * self._mean_best_acceptance**num_levels
            drafting_cost = num_levels * self._level_seconds * self._costs.tokens_per_second
            verification_cost = self._costs.verification_cost(self._num_nodes, num_extra=num_levels)
            if expected_tokens > max(MIN_EXPECTED_TOKENS, drafting_cost + verification_cost):
                return True
        return False

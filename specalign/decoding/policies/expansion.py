"""Decides, while a drafter is running, whether its drafts grow by another level. It is used where reads are free."""

import torch
from torch import Tensor

from specalign.decoding.policies.calibration import acceptance_probabilities
from specalign.decoding.policies.round_costs import MIN_EXPECTED_TOKENS, RoundCosts
from specalign.decoding.shapes import MAX_BRANCHING

# A level that does not pay for itself is still drafted if this many levels together would.
_MAX_LOOKAHEAD_LEVELS = 3


class CostAwareExpansion:
    """Grows a batch's drafts while further levels are expected to gain more tokens than they cost, on average.

    It is an `ExpansionPolicy`: the drafter calls it after each level, and it returns the nodes to expand.
    """

    def __init__(
        self, costs: RoundCosts, level_seconds: float, calibration: Tensor, is_used: Tensor, mean_best_acceptance: float
    ) -> None:
        """`calibration` is [batch, weights]. `is_used` [batch] marks the rows that use this drafter's draft."""
        self._costs = costs
        self._level_seconds = level_seconds  # the drafter's time for one more level
        self._calibration = calibration[:, None, None]
        self._mean_best_acceptance = mean_best_acceptance  # assumed for every level that is not yet drafted

        self._num_nodes = 0  # of each draft, that are expected to be verified
        self._parent_probabilities = is_used[:, None].float()  # the path probabilities of the nodes last expanded

        # The adaptive policy reads these once the draft is complete.
        self.num_expansions = 0  # levels drafted after the first
        self.best_acceptance_by_level: list[float] = []  # the acceptance probability of the best parent's best child

    def __call__(self, confidences: Tensor) -> Tensor | None:
        """Takes the newest level's confidences [batch, parents, children], and returns the flat indices to expand."""
        acceptance = acceptance_probabilities(confidences, self.num_expansions > 0, self._calibration)
        self.best_acceptance_by_level.append(float(acceptance[:, 0].amax(1).mean()))

        path_probabilities = (self._parent_probabilities[..., None] * acceptance).flatten(1)
        likeliest = torch.topk(path_probabilities, min(MAX_BRANCHING, path_probabilities.shape[1]))
        best, *others = likeliest.values.mean(0).tolist()

        # A node that is worth verifying is added to `_num_nodes`. It is expanded if its best child is likely to be
        # worth verifying too. The level's best node is always added and expanded.
        node_cost = max(MIN_EXPECTED_TOKENS, self._costs.mean_node_cost(self._num_nodes))
        self._num_nodes += 1 + sum(probability > node_cost for probability in others)
        expanded = [
            best,
            *(probability for probability in others if probability * self._mean_best_acceptance > node_cost),
        ]

        if not self._is_worth_expanding(probability_of_reaching_level=sum(expanded)):
            return None
        self.num_expansions += 1
        self._parent_probabilities = likeliest.values[:, : len(expanded)]
        return likeliest.indices[:, : len(expanded)]

    def _is_worth_expanding(self, probability_of_reaching_level: float) -> bool:
        """Says whether the next level, or the next few together, are expected to gain more tokens than they cost."""
        expected_tokens = 0.0
        for num_levels in range(1, _MAX_LOOKAHEAD_LEVELS + 1):
            expected_tokens += probability_of_reaching_level * self._mean_best_acceptance**num_levels
            drafting_cost = num_levels * self._level_seconds * self._costs.tokens_per_second
            verification_cost = self._costs.verification_cost(self._num_nodes, num_extra=num_levels)
            if expected_tokens > max(MIN_EXPECTED_TOKENS, drafting_cost + verification_cost):
                return True
        return False

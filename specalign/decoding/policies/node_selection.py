"""Selects which drafted nodes the target verifies. The sequences of a batch compete for the same forward pass."""

import math
from typing import NamedTuple

from specalign.decoding.draft_tree import DraftTree
from specalign.decoding.policies.round_costs import MIN_EXPECTED_TOKENS, RoundCosts


class _Candidate(NamedTuple):
    """Identifies a drafted node, and gives the number of tokens that verifying it is expected to gain."""

    expected_tokens: float
    node_index: int
    tree_index: int


def select_nodes(trees: list[DraftTree], is_sampled: list[bool], costs: RoundCosts, max_nodes: int) -> list[list[int]]:
    """Returns the ascending indices of the nodes to verify in each tree, always with the root.

    It takes the likeliest drafted nodes of all trees, as many as are worth their cost, and at most `max_nodes`.
    `is_sampled` says which trees are sampled chains.
    """
    candidates = _rank_candidates(trees, is_sampled)[:max_nodes]
    expected_tokens = [candidate.expected_tokens for candidate in candidates]
    if any(is_sampled):
        num_selected = _count_until_first_unprofitable(expected_tokens, costs)
    else:
        num_selected = _count_with_best_net_gain(expected_tokens, costs)

    selections = [[0] for _ in trees]
    for candidate in candidates[:num_selected]:
        selections[candidate.tree_index].append(candidate.node_index)
    return [sorted(node_indices) for node_indices in selections]


def _rank_candidates(trees: list[DraftTree], is_sampled: list[bool]) -> list[_Candidate]:
    """Lists every drafted node, likeliest first.

    No node is likelier than its parent, and a tie goes to the lower index, so a parent always precedes its children.
    """
    candidates = []
    for tree_index, tree in enumerate(trees):
        for node_index in range(1, len(tree)):
            expected_tokens = tree[node_index].path_probability
            if is_sampled[tree_index] and node_index == 1:
                # The calibration learns nothing from a sampled chain unless it is verified.
                # So its first token is always verified, as far as `max_nodes` allows.
                expected_tokens = math.inf
            candidates.append(_Candidate(expected_tokens, node_index, tree_index))

    candidates.sort(key=lambda candidate: (-candidate.expected_tokens, candidate.node_index, candidate.tree_index))
    return candidates


def _count_with_best_net_gain(expected_tokens: list[float], costs: RoundCosts) -> int:
    """Returns the number of leading candidates that maximises the expected tokens less the cost of verifying."""
    total_gains = [0.0]  # entry n is for the first n candidates
    for gain in expected_tokens:
        if gain > MIN_EXPECTED_TOKENS:
            total_gains.append(total_gains[-1] + gain)

    def net_gain(count: int) -> float:
        return total_gains[count] - costs.verification_cost(0, num_extra=count)

    return max(range(len(total_gains)), key=net_gain)


def _count_until_first_unprofitable(expected_tokens: list[float], costs: RoundCosts) -> int:
    """Returns the number of candidates before the first one that is not worth its cost.

    Rejection sampling is exact only if the decision to verify a sampled token does not depend on which token was drawn.
    Later confidences reveal what was drawn, so tokens are decided from left to right, without looking at those. That
    rules out searching for the best total.
    """
    for count, gain in enumerate(expected_tokens):
        if gain <= costs.min_node_cost(count):
            return count
    return len(expected_tokens)

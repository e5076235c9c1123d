"""Grows, merges and prunes the draft tree of a single sequence on the host, for the adaptive policy on a CPU.

It does the work of `expansion.py` and `candidates.py`. For one small tree, their hundreds of tensor operations would
take longer than the drafter's layers.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from specalign.decoding.draft import NO_PARENT, Draft
from specalign.decoding.draft_tree import DraftTree, Node, NodeSource, likeliest_nodes
from specalign.decoding.policies.acceptance_stats import AcceptanceStats, CalibrationKey
from specalign.decoding.policies.cost_model import DraftCost
from specalign.decoding.policies.feedback import Feedback
from specalign.decoding.policies.node_selection import count_with_best_net_gain
from specalign.decoding.policies.round_costs import MIN_EXPECTED_TOKENS, RoundCosts
from specalign.decoding.shapes import MAX_BRANCHING, DraftShape

# A token with a lower confidence gets no node, unless it is the drafter's best.
_MIN_CONFIDENCE = 0.02
# A node's best child is mostly either near certain or doubtful. Its two cases are this far from the mean to 0 or 1.
_CHILD_SPREAD = 0.8


class HostTreeBuilder:
    """Implements `TreeBuilder`. The tree starts as lookup's, and the drafter adds a level at a time."""

    def __init__(
        self,
        start: DraftTree,
        limit: DraftShape,
        costs: RoundCosts,
        draft_cost: DraftCost,
        acceptance: AcceptanceStats,
        key: CalibrationKey,
        overrules_lookup: bool = False,
    ) -> None:
        """`start` is lookup's tree, or the root alone. `limit` has the drafter's depth, and the most verified nodes.

        If the drafter `overrules_lookup`, only its own confidences count for the children of a node that it expands.
        """
        self._limit = limit
        self._costs = costs
        self._draft_cost = draft_cost
        self._acceptance = acceptance
        self._key = key
        self._overrules_lookup = overrules_lookup

        self._tree = likeliest_nodes(start, sum(node.path_probability > MIN_EXPECTED_TOKENS for node in start[1:]))
        self._lookup_indices = {(node.parent, node.token): index for index, node in enumerate(self._tree)}
        self._frontier = [0]  # the nodes whose logits come next
        self._expanded: list[int] = []  # in the order of their entries in the drafter's cache
        self._depth = 0
        self._verified = [0]  # the root and the nodes that are worth verifying, the likeliest first

        self.expansion_seconds = 0.0  # the drafter's time for the levels after the first

    def add_level(self, logits: Tensor, draft_to_target_ids: Tensor | None) -> tuple[Tensor, Tensor] | None:
        target_ids = None if draft_to_target_ids is None else draft_to_target_ids.numpy()
        if self._overrules_lookup:
            for (parent, _), index in self._lookup_indices.items():
                if parent in self._frontier:
                    self._tree[index].confidence = 0.0

        row_by_child = {}
        for row, row_logits in enumerate(logits.float().numpy()):
            for token, confidence in _likeliest_tokens(row_logits, target_ids):
                row_by_child[self._add_node(self._frontier[row], token, confidence)] = row
        self._depth += 1

        self._acceptance.set_path_probabilities(self._tree, self._key)
        self._choose_verified_nodes()
        children = sorted(row_by_child, key=self._probability, reverse=True)
        if not children:
            return None  # the logits are not finite

        best_child = self._tree[children[0]]
        parent_probability = max(self._probability(best_child.parent), 1e-9)
        self._acceptance.record_best_acceptance(self._key, best_child.path_probability / parent_probability)

        self._frontier = self._worth_expanding(children) if self._depth < self._limit.depth else []
        if not self._frontier:
            return None
        self._expanded += self._frontier
        self.expansion_seconds += self._draft_cost.level_seconds(len(self._frontier))
        tokens = [self._tree[index].token for index in self._frontier]
        return _one_row(tokens), _one_row([row_by_child[index] for index in self._frontier])

    def _probability(self, index: int) -> float:
        return self._tree[index].path_probability

    def _add_node(self, parent: int, token: int, confidence: float) -> int:
        """Adds a token of the drafter's, or merges it with lookup's node as `merge_with_lookup` does."""
        index = self._lookup_indices.get((parent, token))
        if index is None:
            self._tree.append(Node(token, parent, confidence))
            return len(self._tree) - 1

        node = self._tree[index]
        node.confidence = 1 - (1 - confidence) * (1 - node.confidence)
        node.source = NodeSource.DRAFTER if self._overrules_lookup else NodeSource.DRAFTER_AND_LOOKUP
        return index

    def _choose_verified_nodes(self) -> None:
        # No node is likelier than its parent, and the sort is stable, so a kept node's parent is kept too.
        ranked = sorted(range(len(self._tree)), key=self._probability, reverse=True)[: 1 + self._limit.num_nodes]
        expected_tokens = [self._probability(index) for index in ranked[1:]]
        count = count_with_best_net_gain(expected_tokens, self._costs, range(1, len(ranked)))
        self._verified = ranked[: 1 + count]

    def _worth_expanding(self, children: list[int]) -> list[int]:
        """Returns the first few of `children`, or none if another level is expected to cost more than it gains."""
        # To be verified, a new node must displace the weakest one, or pay for a larger pass.
        num_verified = len(self._verified) - 1
        bar = self._probability(self._verified[-1])
        if num_verified < self._limit.num_nodes:
            bar = min(bar, self._costs.min_node_cost(num_verified))
        bar = max(bar, MIN_EXPECTED_TOKENS)

        mean = self._acceptance.mean_best_acceptance(self._key)
        spread = _CHILD_SPREAD * min(mean, 1 - mean)

        best_count = 0
        best_net_gain = 0.0
        gain = 0.0
        for count, index in enumerate(children[:MAX_BRANCHING], start=1):
            probability = self._probability(index)
            gain += sum(max(0.0, probability * child - bar) for child in (mean - spread, mean + spread)) / 2
            net_gain = gain - self._draft_cost.level_seconds(count) * self._costs.tokens_per_second
            if net_gain > best_net_gain:
                best_count = count
                best_net_gain = net_gain
        return children[:best_count]

    def draft(self) -> Draft:
        kept = self._likeliest_path_first
        places = {index: place for place, index in enumerate(kept)} | {NO_PARENT: NO_PARENT}
        tokens = _one_row([self._tree[index].token for index in kept])
        parents = [places[self._tree[index].parent] for index in kept]
        if all(parent == place - 1 for place, parent in enumerate(parents)):
            return Draft(tokens, _one_row(parents))

        tree_mask = np.eye(len(kept), dtype=bool)
        for place, parent in enumerate(parents[1:], start=1):
            tree_mask[place] |= tree_mask[parent]
        return Draft(tokens, _one_row(parents), torch.from_numpy(tree_mask[None]))

    def count_entries_of(self, accepted_tokens: list[int]) -> int:
        """Returns how many of the draft's first entries in the drafter's cache are those of the accepted path."""
        count = 0
        parent = 0
        for index, token in zip(self._expanded, accepted_tokens, strict=False):
            node = self._tree[index]
            if node.parent != parent or node.token != token:
                break
            count += 1
            parent = index
        return count

    def feedback(self) -> Feedback:
        """Describes the whole tree, and the nodes of `draft` within it."""
        tree = self._tree
        return Feedback(
            tokens=np.array([[node.token for node in tree]]),
            parents=np.array([[node.parent for node in tree]]),
            confidences=np.array([[node.confidence for node in tree[1:]]]),
            sources=np.array([[node.source for node in tree[1:]]], dtype=int),
            kept=np.array([self._likeliest_path_first]),
            is_sampled=False,
        )

    @cached_property
    def _likeliest_path_first(self) -> list[int]:
        """The finished tree's verified nodes, depth first. If that first path is accepted, no cache entry moves."""
        children = defaultdict(list)
        for index in reversed(self._verified[1:]):
            children[self._tree[index].parent].append(index)

        order = []
        stack = [0]
        while stack:
            order.append(stack.pop())
            stack += children[order[-1]]
        return order


def _likeliest_tokens(logits: np.ndarray, target_ids: np.ndarray | None) -> list[tuple[int, float]]:
    """Returns a few tokens and their probabilities, the likeliest first. Logits that are not finite give none."""
    with np.errstate(invalid="ignore", over="ignore"):
        weights = np.exp(logits - logits.max())
    total = float(weights.sum())
    columns = np.flatnonzero(weights >= min(_MIN_CONFIDENCE * total, 1.0))

    tokens = columns if target_ids is None else target_ids[columns]
    pairs = zip(tokens.tolist(), (weights[columns] / total).tolist(), strict=True)
    return sorted(pairs, key=lambda pair: -pair[1])[:MAX_BRANCHING]


def _one_row(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array([values], dtype=np.int64))

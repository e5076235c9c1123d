"""Builds and scores each sequence's lookup tree for the adaptive policy, on the host."""

from collections import abc, defaultdict
from itertools import zip_longest

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft, VerifyResult
from specalign.decoding.draft_tree import DraftTree, draft_from_trees, likeliest_nodes
from specalign.decoding.lookup import SuffixMatcher
from specalign.decoding.policies.acceptance_stats import AcceptanceStats, CalibrationKey
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape

# Lookup proposes no node whose path has a lower confidence.
_MIN_CONFIDENCE = 0.02


class LookupTrees:
    """Holds the lookup trees of the current round."""

    def __init__(self, shape: DraftShape) -> None:
        self._shape = shape
        self._matchers: dict[Sequence, SuffixMatcher] = defaultdict(SuffixMatcher)
        self._trees: list[DraftTree] = []
        self._key = CalibrationKey(drafter_index=None, is_greedy=True, merges_lookup=False)
        # Entry k is the batch's mean gain from verifying each tree's k-th likeliest node.
        self.expected_tokens: list[float] = []

    def build(self, batch: Batch, acceptance: AcceptanceStats) -> float:
        """Builds the round's trees, and returns the mean probability that lookup's likeliest next token is accepted."""
        self._key = self._key._replace(is_greedy=batch.sampling.is_greedy)
        self._trees = []
        ranked_by_sequence = []
        for sequence in batch.sequences:
            shape = self._shape.at_most(sequence.max_draft_depth)
            tree = self._matchers[sequence].build_tree(sequence.token_ids, shape, _MIN_CONFIDENCE)
            acceptance.set_path_probabilities(tree, self._key)
            self._trees.append(tree)
            ranked_by_sequence.append(sorted((node.path_probability for node in tree[1:]), reverse=True))

        by_rank = zip_longest(*ranked_by_sequence, fillvalue=0.0)
        self.expected_tokens = [sum(probabilities) / len(self._trees) for probabilities in by_rank]
        return self.expected_tokens[0] if self.expected_tokens else 0.0

    def tree(self, row: int) -> DraftTree:
        return self._trees[row]

    def to_draft(self, batch: Batch, max_nodes: int) -> Draft:
        """Copies each tree's likeliest nodes to the device. A captured round pads them to `max_nodes`."""
        trees = [likeliest_nodes(tree, max_nodes) for tree in self._trees]
        num_drafted = max_nodes if batch.is_captured else min(max_nodes, len(self.expected_tokens))
        # Chains would need graphs of their own.
        needs_tree_mask = batch.is_captured and self._shape.is_tree
        return draft_from_trees(trees, batch.size, num_drafted, batch.device, needs_tree_mask)

    def record_results(self, results: list[VerifyResult], rows: abc.Iterable[int], acceptance: AcceptanceStats) -> None:
        """Updates lookup's calibration from the tokens that these rows generated."""
        for row in rows:
            acceptance.record_outcome(self._trees[row], self._key, results[row].tokens)

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)

"""Prompt lookup: drafts without a model, by copying what followed earlier occurrences of the sequence's last tokens."""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft
from specalign.decoding.draft_tree import DraftTree, Node, NodeSource, draft_from_trees
from specalign.decoding.proposer import HostProposer
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape

# A longer match counts as one of this many tokens.
_MAX_MATCH_LENGTH = 64
# Only this many matches, the longest, are used for a draft.
_MAX_MATCHES = 16
# A match of this many tokens is taken to continue half of the time.
_EVEN_ODDS_MATCH_LENGTH = 2


class _Match(NamedTuple):
    """Locates an earlier occurrence of the sequence's last `length` tokens."""

    length: int
    distance: int  # how many tokens before the sequence's end the occurrence ends


class _Continuation(NamedTuple):
    """Holds a token that may come next, and the matches that predict it."""

    token: int
    confidence: float
    matches: list[_Match]


class _QueuedNode(NamedTuple):
    """Holds a node that may still join the tree. The first two fields order a min-heap, likeliest node first."""

    negative_path_confidence: float
    tie_breaker: int
    depth: int
    node: Node
    matches: list[_Match]


class SuffixMatcher:
    """Finds the earlier occurrences of one sequence's last tokens, and builds draft trees from them.

    It works incrementally, so each call's `token_ids` must extend those of the call before.
    """

    def __init__(self) -> None:
        self._token_ids = np.zeros(0, np.int64)
        # For each position, how many of the tokens that end there equal the sequence's last tokens.
        self._match_lengths = np.zeros(0, np.int64)

    def build_tree(self, token_ids: list[int], shape: DraftShape, min_path_confidence: float = 0.0) -> DraftTree:
        """Returns the likeliest continuations that fit `shape`, likeliest node first.

        A node is left out if the product of the confidences on its path is below `min_path_confidence`.
        """
        root = _QueuedNode(
            negative_path_confidence=-1.0,
            tie_breaker=0,
            depth=0,
            node=Node(token_ids[-1]),
            matches=self._find_matches(token_ids),
        )
        queue = [root]
        tree: DraftTree = []
        while queue and len(tree) <= shape.num_nodes:
            parent = heapq.heappop(queue)
            parent_index = len(tree)
            tree.append(parent.node)
            if parent.depth >= shape.depth:
                continue

            continuations = _continuations(token_ids, parent.matches, parent.depth)
            if not shape.is_tree:
                continuations = continuations[:1]

            for rank, (token, confidence, matches) in enumerate(continuations):
                path_confidence = -parent.negative_path_confidence * confidence
                if path_confidence >= min_path_confidence:
                    child = Node(token, parent_index, confidence, NodeSource.LOOKUP)
                    tie_breaker = len(tree) * _MAX_MATCHES + rank
                    heapq.heappush(queue, _QueuedNode(-path_confidence, tie_breaker, parent.depth + 1, child, matches))
        return tree

    def _find_matches(self, token_ids: list[int]) -> list[_Match]:
        """Returns the longest matches, longest first. Among matches of one length, the most recent comes first."""
        self._update_match_lengths(token_ids)

        # The last position is left out, since it only matches itself.
        ends = np.flatnonzero(self._match_lengths[:-1])[::-1]
        longest_first = np.argsort(-self._match_lengths[ends], kind="stable")
        ends = ends[longest_first[:_MAX_MATCHES]]

        lengths = self._match_lengths[ends].tolist()
        distances = (len(token_ids) - 1 - ends).tolist()
        return [_Match(length, distance) for length, distance in zip(lengths, distances, strict=True)]

    def _update_match_lengths(self, token_ids: list[int]) -> None:
        first_new = len(self._token_ids)
        self._token_ids = np.concatenate([self._token_ids, np.array(token_ids[first_new:], np.int64)])

        if first_new < len(token_ids) - _MAX_MATCH_LENGTH:
            # Only the last tokens can be part of a match, so the count starts afresh from there.
            first_new = len(token_ids) - _MAX_MATCH_LENGTH
            self._match_lengths = np.zeros(first_new, np.int64)

        for position in range(first_new, len(token_ids)):
            # Wherever the new token occurs, it extends the match that ended one position earlier.
            previous_lengths = np.concatenate([[0], self._match_lengths])
            extended_lengths = np.minimum(previous_lengths + 1, _MAX_MATCH_LENGTH)
            is_same_token = self._token_ids[: position + 1] == token_ids[position]
            self._match_lengths = extended_lengths * is_same_token


def _continuations(token_ids: list[int], matches: list[_Match], depth: int) -> list[_Continuation]:
    """Returns the tokens that `matches`, longest first, predict after `depth` drafted tokens, most confident first."""
    matches_by_token: dict[int, list[_Match]] = defaultdict(list)
    for match in matches:
        # A match close to the end is a repeating pattern, so the copy wraps around when it reaches the end.
        offset_from_end = depth % match.distance - match.distance
        matches_by_token[token_ids[offset_from_end]].append(match)

    total_weight = _vote_weight(matches)
    continuations = []
    for token, token_matches in matches_by_token.items():
        vote_fraction = _vote_weight(token_matches) / total_weight
        # The tokens drafted so far extend the longest match.
        match_length = token_matches[0].length + depth
        confidence = vote_fraction * match_length / (match_length + _EVEN_ODDS_MATCH_LENGTH)
        continuations.append(_Continuation(token, confidence, token_matches))
    return sorted(continuations, key=lambda continuation: -continuation.confidence)


def _vote_weight(matches: list[_Match]) -> float:
    """Sums the matches' weights. A match that is one token longer counts double."""
    return sum(2.0**match.length for match in matches)


class LookupProposer(HostProposer):
    """Drafts by prompt lookup in a fixed shape. The adaptive policy uses `SuffixMatcher` directly instead."""

    drafts_trees = True

    def __init__(self) -> None:
        self._matchers: dict[int, SuffixMatcher] = {}  # by slot

    def start(self, sequence: Sequence) -> None:
        self._matchers[sequence.slot] = SuffixMatcher()

    def draft_on_host(self, batch: Batch, shape: DraftShape) -> Draft:
        trees = []
        for sequence in batch.sequences:
            matcher = self._matchers[sequence.slot]
            trees.append(matcher.build_tree(sequence.token_ids, shape.at_most(sequence.max_draft_depth)))

        num_drafted = min(batch.bucketed(max(len(tree) for tree in trees) - 1), shape.num_nodes)
        draft = draft_from_trees(trees, batch.size, num_drafted, batch.device)
        return draft._replace(confidences=None) if shape.threshold is None else draft

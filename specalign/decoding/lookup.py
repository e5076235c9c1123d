"""Drafts with no model: what followed the end of the text, wherever that end has appeared before."""

import heapq
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from specalign.decoding.draft import Draft, ExpansionPolicy, Proposer
from specalign.decoding.draft_tree import FOUND, DraftTree, Node, as_draft
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner

_MAX_MATCH, _MAX_PLACES = 64, 16
_EVEN_MATCH = 2  # a match of this length is taken to go on half the time

Place = tuple[int, int]  # a match's length, and how far behind the text's end it ends


class Suffixes:
    """Knows, for each position of a growing text, how many tokens up to there equal the text's last ones."""

    def __init__(self) -> None:
        self._lengths, self._text = np.zeros((2, 0), np.int64)

    def sketch(self, text: list[int], shape: DraftShape, least: float = 0.0) -> DraftTree:
        """The likeliest continuations, best first, down to those whose whole path has the confidence `least`."""
        nodes: DraftTree = []
        frontier = [(-1.0, 0, 0, Node(text[-1]), self._places(text))]
        while frontier and len(nodes) <= shape.num_nodes:
            negative_value, _, depth, node, places = heapq.heappop(frontier)
            nodes.append(node)
            branches = _branches(text, places, depth) if depth < shape.depth else []
            for rank, (confidence, token, rest) in enumerate(branches if shape.is_tree else branches[:1]):
                if -negative_value * confidence >= least:
                    child, order = Node(token, len(nodes) - 1, confidence, FOUND), len(nodes) * _MAX_PLACES + rank
                    heapq.heappush(frontier, (negative_value * confidence, order, depth + 1, child, rest))
        return nodes

    def _places(self, text: list[int]) -> list[Place]:
        """The longest matches, the latest first among equals."""
        known = len(self._text)
        self._text = np.concatenate([self._text, np.array(text[known:], np.int64)])
        if known < len(text) - _MAX_MATCH:
            known = len(text) - _MAX_MATCH
            self._lengths = np.zeros(known, np.int64)
        for last in range(known, len(text)):
            longer = np.minimum(np.concatenate([[0], self._lengths]) + 1, _MAX_MATCH)
            self._lengths = longer * (self._text[: last + 1] == text[last])
        ends = np.flatnonzero(self._lengths[:-1])[::-1]
        ends = ends[np.argsort(-self._lengths[ends], kind="stable")[:_MAX_PLACES]]
        return list(zip(self._lengths[ends].tolist(), (len(text) - 1 - ends).tolist(), strict=True))


def _branches(text: list[int], places: list[Place], depth: int) -> list[tuple[float, int, list[Place]]]:
    """Each token that follows at this depth, with its confidence and its places. A match one longer counts double."""
    by_token = defaultdict(list)
    for length, distance in places:
        # A match close to the end is a repeating pattern, so it wraps around.
        by_token[text[depth % distance - distance]].append((length, distance))
    total, branches = sum(2.0**length for length, _ in places), []
    for token, own in by_token.items():
        share, matched = sum(2.0**length for length, _ in own) / total, own[0][0] + depth
        branches.append((share * matched / (matched + _EVEN_MATCH), token, own))
    return sorted(branches, key=lambda branch: -branch[0])


class LookupProposer(Proposer):
    drafts_trees = True

    def __init__(self, target: ModelRunner) -> None:
        self._tensor = target.tensor

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._suffixes = Suffixes()

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        nodes = self._suffixes.sketch(sequence, shape)
        confidences = torch.tensor([node.confidence for node in nodes[1:]]) if expansion_policy else None
        return replace(as_draft(nodes, self._tensor), confidences=confidences)

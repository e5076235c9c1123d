"""Defines what the adaptive policy reads back about a round's drafts, and how it is used on the host."""

from typing import Any, NamedTuple

from torch import Tensor

from specalign.decoding.draft import NO_PARENT
from specalign.decoding.draft_tree import DraftTree, Node, NodeSource
from specalign.decoding.policies.candidates import Candidates

# The calibrations learn from at most this many sequences a round, so that a large batch does not keep the host busy.
_MAX_LEARNING_ROWS = 4


def rows_to_learn_from(num_sequences: int, round_index: int) -> list[int]:
    """Returns the rows whose outcomes update the calibrations in this round. The rows of a large batch take turns."""
    count = min(num_sequences, _MAX_LEARNING_ROWS)
    return [(round_index * count + offset) % num_sequences for offset in range(count)]


class DraftCounts(NamedTuple):
    """Counts a drafter's nodes in one sequence's round."""

    num_drafted: int
    num_accepted: int
    num_accepted_alone: int  # those that lookup did not propose too
    num_charged: int  # verified nodes, padding included, that lookup did not propose


class Feedback(NamedTuple):
    """Holds every candidate node of a round: as tensors on the device, and as arrays once it has been read."""

    tokens: Any  # [batch, candidates]
    parents: Any  # [batch, candidates]
    confidences: Any  # [batch, candidates - 1]
    sources: Any  # [batch, candidates - 1]
    kept: Any  # [batch, verified nodes]: the index of each among the candidates
    is_sampled: bool

    @classmethod
    def of(cls, candidates: Candidates, kept: Tensor) -> "Feedback":
        draft = candidates.draft
        return cls(draft.tokens, draft.parents, draft.confidences, candidates.sources, kept, draft.logits is not None)

    @property
    def num_verified(self) -> int:
        """Returns the number of nodes after the root in the target's pass."""
        return self.kept.shape[1] - 1

    def tree_with_outcomes(self, row: int) -> DraftTree:
        """Returns one sequence's nodes whose outcome the round's tokens reveal. Padding stays, as nodes with no parent.

        A token drafted by argmax or top-k is accepted exactly if the target generates it, so its outcome is known even
        if it was not verified. A sampled token's outcome is known only if it went through rejection sampling.
        """
        root_token, *tokens = self.tokens[row].tolist()
        columns = zip(
            tokens,
            self.parents[row, 1:].tolist(),
            self.confidences[row].tolist(),
            self.sources[row].tolist(),
            strict=True,
        )
        nodes = [Node(token, parent, confidence, NodeSource(source)) for token, parent, confidence, source in columns]
        return [Node(root_token), *(nodes[: self.num_verified] if self.is_sampled else nodes)]

    def counts(self, row: int, path: list[int]) -> DraftCounts:
        """Counts the drafter's nodes in one sequence, whose accepted path of verified nodes is `path`."""
        sources = self.sources[row].tolist()
        parents = self.parents[row, 1:].tolist()
        verified_sources = [sources[index - 1] for index in self.kept[row, 1:].tolist()]
        accepted_sources = [verified_sources[node - 1] for node in path[1:]]

        is_drafted = [
            source != NodeSource.LOOKUP and parent != NO_PARENT for source, parent in zip(sources, parents, strict=True)
        ]
        return DraftCounts(
            num_drafted=sum(is_drafted),
            num_accepted=len(accepted_sources) - accepted_sources.count(NodeSource.LOOKUP),
            num_accepted_alone=accepted_sources.count(NodeSource.DRAFTER),
            num_charged=verified_sources.count(NodeSource.DRAFTER),
        )

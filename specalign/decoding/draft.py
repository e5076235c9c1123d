"""What a drafter hands to the decoder."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.masks import chain_tree_mask
from specalign.target.pool import PoolLine

# Hears the confidences [parents, children] of a draft's newest level. Returns the flat indices of the nodes to go on
# from, and none to stop.
ExpansionPolicy = Callable[[list[list[float]]], list[int]]


@dataclass(frozen=True)
class Draft:
    """A tree whose root, node 0, is the anchor: the newest token, which the target has emitted but not yet read."""

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes]; -1 for the root, and a parent comes before its children
    tree_mask: Tensor | None = None  # [nodes, nodes]: each node's ancestors and itself. None for a chain.
    logits: Tensor | None = None  # [nodes - 1, vocabulary]: what a sampled chain was drawn from
    # [nodes - 1]: each node's chance once its parent is accepted, as the drafter sees it. A steered draft has them.
    # A sampled token's must not depend on which token was drawn, since it may decide whether that token is verified.
    confidences: Tensor | None = None

    @classmethod
    def chain(cls, tokens: Tensor, logits: Tensor | None = None, confidences: Tensor | None = None) -> "Draft":
        return cls(tokens, torch.arange(-1, len(tokens) - 1, device=tokens.device), None, logits, confidences)

    @classmethod
    def tree(cls, tokens: Tensor, parents: Tensor, max_depth: int, confidences: Tensor | None = None) -> "Draft":
        itself = tree_mask = torch.eye(len(tokens), dtype=torch.bool, device=tokens.device)
        for _ in range(max_depth):
            tree_mask = itself | tree_mask[parents.clamp(min=0)]
        return cls(tokens, parents, tree_mask, None, confidences)

    def cut(self, length: int) -> "Draft":
        """The first drafted tokens of a chain."""
        logits = self.logits[:length] if self.logits is not None and length else None
        return Draft.chain(self.tokens[: length + 1], logits)

    def paths(self) -> Tensor:
        """[nodes, nodes]: the tokens from the root to each node, with the root's in every other place."""
        tree_mask = chain_tree_mask(self.tokens) if self.tree_mask is None else self.tree_mask
        return torch.where(tree_mask, self.tokens, self.tokens[0])


def tree_depth(parents: Sequence[int]) -> int:
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return max(depths)


class ChainBuilder:
    """A chain that is being drafted."""

    def __init__(self, anchor: Tensor, sampler: Sampler, depth: int, expansion_policy: ExpansionPolicy | None) -> None:
        self._sampler, self._depth, self._expansion_policy = sampler, depth, expansion_policy
        self.tokens, self._logits, self._confidences = [anchor], list[Tensor](), list[Tensor]()
        self.is_open = depth > 0

    def add(self, logits: Tensor, confidence: Tensor | None = None) -> bool:
        """Drafts a token from logits [1, vocabulary]. Returns whether another is wanted."""
        token, sampled = self._sampler.draft_token(logits)
        if confidence is None and self._expansion_policy:
            confidence = self._sampler.sampling.confidence(logits)
        self.tokens.append(token)
        self._logits += [] if sampled is None else [sampled]
        self._confidences += [] if confidence is None else [confidence]
        self.is_open = len(self.tokens) <= self._depth
        if self.is_open and self._expansion_policy:
            self.is_open = bool(self._expansion_policy([self._confidences[-1].tolist()]))
        return self.is_open

    def draft(self) -> Draft:
        logits, confidences = (torch.cat(parts) if parts else None for parts in (self._logits, self._confidences))
        return Draft.chain(torch.cat(self.tokens), logits, confidences)


class DraftRequest(NamedTuple):
    """A fork, and the arguments of its `propose`."""

    proposer: "Proposer"
    sequence: list[int]
    hidden_states: HiddenStates
    shape: DraftShape
    expansion_policy: ExpansionPolicy | None


class Proposer(ABC):
    """A drafter at work on one request at a time."""

    aux_layer_ids: tuple[int, ...] = ()  # the target's features that it reads
    max_depth: int = 1 << 30
    drafts_trees: bool = False
    can_sample_chains: bool = True
    batches_drafts: bool = False  # its forks share their passes
    cost_key: object = None  # its repr is the same for drafters of this class that take the same time

    @abstractmethod
    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        """Begins a request. The features, each [tokens, width], cover the prompt but for its last token."""

    @abstractmethod
    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        """Drafts what follows `sequence`, in at most `shape`. A drafter that works level by level obeys `expansion_policy`.

        The features cover the tokens that the target has read and kept since the last call, so they end just
        before the anchor.
        """

    def rollback(self, num_accepted: int) -> None:  # noqa: B027
        """Only so many of its last tokens are in the text. Unless told so, the text follows them up to the anchor."""

    def finish(self) -> None:  # noqa: B027
        """The request has ended."""

    def fork(self, line: PoolLine) -> "Proposer":
        """One with the same weights for a row of a batch, which has that place in the target's cache."""
        return copy.copy(self)

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        return [call.proposer.propose(*call[1:]) for call in calls]

    def for_replay(self, text: list[int]) -> "Proposer":
        """One whose greedy drafts along `text` are accepted exactly as these are. Knowing it may make that cheaper."""
        return self

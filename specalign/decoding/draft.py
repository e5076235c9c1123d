"""What a drafter hands to the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.target.masks import chain_ancestry
from specalign.target.model import Features


@dataclass(frozen=True)
class Draft:
    """A tree whose root, node 0, is the anchor: the newest token, which the target has emitted but not yet read."""

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes]; -1 for the root, and a parent comes before its children
    ancestry: Tensor | None = None  # [nodes, nodes]: each node's ancestors and itself. None for a chain.
    logits: Tensor | None = None  # [nodes - 1, vocabulary]: what a sampled chain was drawn from
    confidences: Tensor | None = None  # [nodes - 1]: each token's chance, once those before it in a chain are accepted

    @classmethod
    def chain(cls, tokens: Tensor, logits: Tensor | None = None) -> "Draft":
        return cls(tokens, torch.arange(-1, len(tokens) - 1, device=tokens.device), None, logits)

    @classmethod
    def from_steps(cls, anchor: Tensor, steps: Sequence[tuple[Tensor, Tensor | None]]) -> "Draft":
        """The chain made by successive calls of `Sampler.draft_token`."""
        sampled = [logits for _, logits in steps if logits is not None]
        return cls.chain(torch.cat([anchor, *(token for token, _ in steps)]), torch.cat(sampled) if sampled else None)

    @classmethod
    def tree(cls, tokens: Tensor, parents: Tensor, max_depth: int) -> "Draft":
        itself = ancestry = torch.eye(len(tokens), dtype=torch.bool, device=tokens.device)
        for _ in range(max_depth):
            ancestry = itself | ancestry[parents.clamp(min=0)]
        return cls(tokens, parents, ancestry)

    def paths(self) -> Tensor:
        """[nodes, nodes]: the tokens from the root to each node, with the root's in every other place."""
        ancestry = chain_ancestry(self.tokens) if self.ancestry is None else self.ancestry
        return torch.where(ancestry, self.tokens, self.tokens[0])


def tree_depth(parents: Sequence[int]) -> int:
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return max(depths)


class Proposer(ABC):
    """A drafter at work on one request at a time."""

    taps: tuple[int, ...] = ()  # the target's features that it reads
    max_depth: int = 1 << 30
    drafts_trees: bool = False

    @abstractmethod
    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        """Begins a request. The features, each [tokens, width], cover the prompt but for its last token."""

    @abstractmethod
    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        """Drafts what follows `sequence`, in at most `shape`.

        The features cover the tokens that the target has read and kept since the last call, so they end just
        before the anchor.
        """

    def for_replay(self, text: list[int]) -> "Proposer":
        """One whose greedy drafts along `text` are accepted exactly as these are. Knowing it may make that cheaper."""
        return self

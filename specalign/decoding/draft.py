"""Defines a draft, as tensors on the target's device, and the result of verifying one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.target.masks import chain_tree_mask


@dataclass(frozen=True)
class Draft:
    """Holds the tokens drafted for one sequence in one round, as a tree. A chain is a tree with one child a node.

    Node 0, the root, is the anchor token: the sequence's newest token, which the target has generated but has not yet
    run its layers on. Every other node is a drafted token. A draft of the root alone is plain decoding.
    """

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes]; -1 for the root, and a parent comes before its children

    # [nodes, nodes]: row i is True at node i and at its ancestors, which is what node i attends to. None for a chain.
    tree_mask: Tensor | None = None

    # [nodes - 1, vocabulary]: the drafter's logits that each token of a chain was sampled from, which give rejection
    # sampling its draft distribution q. None if the tokens were chosen deterministically, by argmax or top-k.
    logits: Tensor | None = None

    # [nodes - 1]: the drafter's estimate of the probability that each node is accepted, given that its parent is.
    # Required if the drafter was given an `ExpansionPolicy`. A sampled token's confidence must not depend on which
    # token was drawn: it may decide whether that token is verified, and that would bias the output.
    confidences: Tensor | None = None

    @classmethod
    def chain(cls, tokens: Tensor, logits: Tensor | None = None, confidences: Tensor | None = None) -> "Draft":
        """Makes a draft in which each token follows the one before. `tokens` starts with the anchor token."""
        parents = torch.arange(-1, len(tokens) - 1, device=tokens.device)
        return cls(tokens, parents, logits=logits, confidences=confidences)

    @classmethod
    def tree(cls, tokens: Tensor, parents: Tensor, max_depth: int, confidences: Tensor | None = None) -> "Draft":
        """Makes a draft and its tree mask. No node may be deeper than `max_depth`, with the root at depth 0."""
        identity = torch.eye(len(tokens), dtype=torch.bool, device=tokens.device)
        tree_mask = identity
        for _ in range(max_depth):
            # Each iteration adds one more generation of ancestors.
            tree_mask = identity | tree_mask[parents.clamp(min=0)]
        return cls(tokens, parents, tree_mask=tree_mask, confidences=confidences)

    def truncated(self, num_drafted: int) -> "Draft":
        """Returns this chain with only its first `num_drafted` drafted tokens, and with no confidences."""
        logits = None
        if self.logits is not None and num_drafted > 0:
            logits = self.logits[:num_drafted]
        return Draft.chain(self.tokens[: num_drafted + 1], logits)

    def path_tokens(self) -> Tensor:
        """Returns [nodes, nodes]: row i has the tokens from the root to node i, and the root's token elsewhere."""
        tree_mask = chain_tree_mask(self.tokens) if self.tree_mask is None else self.tree_mask
        return torch.where(tree_mask, self.tokens, self.tokens[0])


class VerifyResult(NamedTuple):
    """Says which nodes of a draft were accepted, and which tokens the round generates."""

    path: list[int]  # the root, then the index of each accepted node

    # The token that follows each node of `path`: the accepted draft tokens, and then one token from the target. That is
    # the recovered token, which replaces the first rejected one, or the bonus token after a whole accepted draft.
    tokens: list[int]

    draft_depth: int  # the most tokens that could have been accepted


def tree_depth(parents: Sequence[int]) -> int:
    """Returns the number of drafted tokens on the longest path of a tree."""
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return max(depths)

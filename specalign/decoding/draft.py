"""Defines a batch's drafts, as tensors on the target's device, and the result of verifying one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The parent of the root, and of a node that is only padding.
NO_PARENT = -1


class Draft(NamedTuple):
    """Holds the tokens drafted in one round, as a tree for each sequence. A chain is a tree with one child a node.

    Node 0, the root, is the anchor token: the sequence's newest token, which the target has generated but has not yet
    run its layers on. A draft of the root alone is plain decoding.

    All sequences have the same number of nodes. A smaller draft is filled up with padding: nodes after the root that
    have no parent. The target runs on them, and they are never accepted.
    """

    tokens: Tensor  # [batch, nodes]
    parents: Tensor  # [batch, nodes]; a parent comes before its children

    # [batch, nodes, nodes]: row i marks node i and its ancestors, which is what node i attends to. None for chains.
    tree_mask: Tensor | None = None

    # [batch, nodes - 1, vocabulary]: the drafter's logits that each token of a chain was sampled from, which give
    # rejection sampling its draft distribution q. If None, the target samples its own tokens and looks for a match.
    logits: Tensor | None = None

    # [batch, nodes - 1]: the drafter's estimate of the probability that each node is accepted, given that its parent
    # is. A sampled token's confidence must not depend on which token was drawn: it may decide whether that token is
    # verified, and that would bias the output.
    confidences: Tensor | None = None

    @classmethod
    def root(cls, anchors: Tensor) -> "Draft":
        """Makes a draft with no drafted tokens, from the anchor tokens [batch]."""
        return cls.chain(anchors[:, None])

    @classmethod
    def chain(cls, tokens: Tensor, logits: Tensor | None = None, confidences: Tensor | None = None) -> "Draft":
        """Makes drafts in which each token follows the one before. Each row of `tokens` starts with its anchor."""
        parents = torch.arange(NO_PARENT, tokens.shape[1] - 1, device=tokens.device).expand_as(tokens)
        return cls(tokens, parents, logits=logits, confidences=confidences)

    @classmethod
    def tree(cls, tokens: Tensor, parents: Tensor, max_depth: int, confidences: Tensor | None = None) -> "Draft":
        """Makes drafts and their tree masks. No node may be deeper than `max_depth`, with the root at depth 0."""
        return cls(tokens, parents, tree_mask=ancestor_mask(parents, max_depth), confidences=confidences)

    @property
    def num_drafted(self) -> int:
        """Returns the number of nodes after the root, padding included."""
        return self.tokens.shape[1] - 1

    def ancestors(self) -> Tensor:
        """Returns the tree mask, also for chains."""
        if self.tree_mask is not None:
            return self.tree_mask
        batch_size, num_nodes = self.tokens.shape
        return self.tokens.new_ones((num_nodes, num_nodes), dtype=torch.bool).tril().expand(batch_size, -1, -1)

    def node_depths(self) -> Tensor:
        """Returns each node's depth [batch, nodes], with the root at 0."""
        if self.tree_mask is None:
            return torch.arange(self.tokens.shape[1], device=self.tokens.device).expand_as(self.tokens)
        return self.tree_mask.sum(-1) - 1

    def depths(self) -> Tensor:
        """Returns the most tokens that can be accepted from each draft, [batch]."""
        return (self.node_depths() * (self.parents != NO_PARENT)).amax(1)

    def padded_beyond(self, max_depths: Tensor) -> "Draft":
        """Turns the nodes that are deeper than `max_depths` [batch] into padding."""
        return self._replace(parents=self.parents.masked_fill(self.node_depths() > max_depths[:, None], NO_PARENT))

    def resized(self, num_drafted: int) -> "Draft":
        """Drops the last nodes, or adds padding, so that there are `num_drafted` after the root. Only for chains."""
        assert self.tree_mask is None
        change = num_drafted - self.num_drafted
        if change == 0:
            return self

        # A negative padding crops.
        has_logits = self.logits is not None and num_drafted > 0
        return Draft(
            tokens=F.pad(self.tokens, (0, change)),
            parents=F.pad(self.parents, (0, change), value=NO_PARENT),
            logits=F.pad(self.logits, (0, 0, 0, change)) if has_logits and self.logits is not None else None,
            confidences=None if self.confidences is None else F.pad(self.confidences, (0, change)),
        )


def ancestor_mask(parents: Tensor, max_depth: int) -> Tensor:
    """Returns the tree mask [batch, nodes, nodes] for `parents` [batch, nodes]. Padding sees the root and itself."""
    batch_size, num_nodes = parents.shape
    mask = torch.eye(num_nodes, dtype=torch.bool, device=parents.device).expand(batch_size, -1, -1)

    # Each iteration doubles the number of generations that the mask covers.
    distant_ancestors = parents.clamp(min=0)
    for _ in range(max_depth.bit_length()):
        mask = mask | mask.gather(1, distant_ancestors[..., None].expand_as(mask))
        distant_ancestors = distant_ancestors.gather(1, distant_ancestors)
    return mask


def keep_nodes(draft: Draft, kept: Tensor, max_depth: int, confidences: Tensor | None = None) -> Draft:
    """Returns the trees of only the nodes `kept` [batch, nodes], which ascend from 0 and include their parents."""
    old_parents = draft.parents.gather(1, kept)
    parents = torch.searchsorted(kept, old_parents).masked_fill(old_parents == NO_PARENT, NO_PARENT)
    return Draft.tree(draft.tokens.gather(1, kept), parents, min(max_depth, kept.shape[1] - 1), confidences)


class VerifyResult(NamedTuple):
    """Says which nodes of one sequence's draft were accepted, and which tokens the round generates."""

    path: list[int]  # the root, then the index of each accepted node

    # The token that follows each node of `path`: the accepted draft tokens, and then one token from the target. That is
    # the recovered token, which replaces the first rejected one, or the bonus token if none was rejected.
    tokens: list[int]

    draft_depth: int  # the most tokens that could have been accepted
    confidences: list[float]  # of the drafted tokens, if the draft is a chain that has them

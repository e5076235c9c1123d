"""EAGLE-2's dynamic draft tree, for any drafter that can continue from a token that it has drafted."""

from collections.abc import Callable

import torch
from torch import Tensor

from specalign.decoding.draft import NO_PARENT, Draft, keep_nodes
from specalign.decoding.proposer import DraftRequest, NewEntries
from specalign.decoding.shapes import MAX_BRANCHING
from specalign.target.step import Step, chain_step, tree_step

# Runs the drafter on one level of the trees, and returns its logits [batch, nodes, draft vocabulary]. The arguments are
# [batch, nodes]: each node's token, and the index of its parent among the nodes of the level before.
Expand = Callable[[Tensor, Tensor], Tensor]


class LevelSteps:
    """Describes the passes over a tree's levels. Its expanded nodes are cached in order, after the new entries."""

    def __init__(self, new: NewEntries) -> None:
        self._slots = new.slots
        self._ends = new.ends
        self._num_nodes = 0
        # [batch, nodes of the newest level, all expanded nodes]. None while every level has had a single node.
        self._tree_mask: Tensor | None = None

    def next_level(self, parents: Tensor) -> Step:
        """Takes the `parents` that `Expand` is given."""
        batch_size, width = parents.shape
        num_earlier = self._num_nodes
        self._num_nodes += width
        if self._tree_mask is None and width == 1:
            return chain_step(self._slots, self._ends + num_earlier, 1)

        if self._tree_mask is None:
            sees_earlier = parents.new_ones((batch_size, width, num_earlier), dtype=torch.bool)
        else:
            sees_earlier = self._tree_mask.gather(1, parents[..., None].expand(-1, -1, num_earlier))
        sees_itself = torch.eye(width, dtype=torch.bool, device=parents.device).expand(batch_size, -1, -1)
        self._tree_mask = torch.cat([sees_earlier, sees_itself], dim=2)
        return tree_step(self._slots, self._ends, self._tree_mask)


def grow_tree(request: DraftRequest, logits: Tensor, expand: Expand, draft_to_target_ids: Tensor | None) -> Draft:
    """Expands the likeliest nodes of each level, and then keeps the likeliest nodes of each whole tree.

    `logits` [batch, 1, draft vocabulary] predict the token after each anchor, and `draft_to_target_ids` maps a reduced
    vocabulary to the target's.

    Children are the top-k tokens and are not sampled. So the tree is verified by sampling from the target and matching
    the result, and may be pruned freely.
    """
    if builder := request.tree_builder:
        while tokens_and_parents := builder.add_level(logits[0], draft_to_target_ids):
            logits = expand(*tokens_and_parents)
        return builder.draft()

    shape = request.shape
    branching = min(MAX_BRANCHING, shape.num_nodes, logits.shape[-1])

    # Each list has a tensor [batch, nodes] for every level, the root first. A score is a path's log probability.
    tokens = [request.anchors[:, None]]
    parents = [torch.full_like(tokens[0], NO_PARENT)]
    scores = [torch.zeros_like(tokens[0], dtype=torch.float32)]
    log_confidences = [scores[0]]

    # The nodes that `logits` belong to, by their index among all nodes, and their scores.
    frontier = torch.zeros_like(tokens[0])
    frontier_scores = scores[0]
    for depth in range(1, shape.depth + 1):
        top = logits.float().nan_to_num().log_softmax(-1).topk(branching)
        child_tokens = top.indices.flatten(1)
        if draft_to_target_ids is not None:
            child_tokens = draft_to_target_ids[child_tokens]
        child_scores = (frontier_scores[..., None] + top.values).flatten(1)

        first_child = sum(level.shape[1] for level in tokens)
        tokens.append(child_tokens)
        parents.append(frontier[..., None].expand_as(top.indices).flatten(1))
        scores.append(child_scores.masked_fill(request.max_depths[:, None] < depth, -torch.inf))
        log_confidences.append(top.values.flatten(1))
        if depth == shape.depth:
            break

        to_expand: Tensor | None
        if request.expansion_policy:
            to_expand = request.expansion_policy(top.values.exp())
        else:
            # A child of this level's r-th best node survives pruning only if r + depth nodes fit in the tree.
            # So expanding more than `num_nodes - depth` nodes would be wasted.
            to_expand = child_scores.topk(min(branching, shape.num_nodes - depth)).indices
        if to_expand is None:
            break

        frontier = first_child + to_expand
        frontier_scores = child_scores.gather(1, to_expand)
        logits = expand(child_tokens.gather(1, to_expand), to_expand // branching)

    # No child outscores its parent, and a stable sort breaks ties in the parent's favour, so the result is connected.
    by_score = torch.cat(scores, dim=1).argsort(dim=1, descending=True, stable=True)
    kept = by_score[:, : shape.num_nodes + 1].sort().values

    confidences = None
    if request.needs_confidences:
        confidences = torch.cat(log_confidences, dim=1).gather(1, kept[:, 1:]).exp()
    return keep_nodes(Draft(torch.cat(tokens, dim=1), torch.cat(parents, dim=1)), kept, depth, confidences)

"""EAGLE-2's dynamic draft tree, for any drafter that can continue from a token that it has drafted."""

from collections.abc import Callable

import torch
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import ExpansionPolicy
from specalign.decoding.shapes import MAX_BRANCHING, DraftShape

# Runs the drafter on one level of the tree, and returns its logits [nodes, draft vocabulary]. The arguments are each
# node's token, and the index of its parent among the rows of the previous logits.
Expand = Callable[[Tensor, Tensor], Tensor]


def grow_tree(
    anchor: Tensor,
    logits: Tensor,
    expand: Expand,
    draft_to_target_ids: Tensor | None,
    shape: DraftShape,
    expansion_policy: ExpansionPolicy | None,
) -> Draft:
    """Expands the likeliest nodes of each level, and then keeps the likeliest nodes of the whole tree.

    `logits` [1, draft vocabulary] predict the token after the anchor, and `draft_to_target_ids` maps a reduced
    vocabulary to the target's.

    Children are the top-k tokens and are not sampled. So the tree is verified by sampling from the target
    and matching the result, and may be pruned freely.
    """
    branching = min(MAX_BRANCHING, shape.num_nodes, logits.shape[-1])

    # Every node so far, the anchor first. A score is the log probability of the path from the anchor.
    tokens = anchor
    parents = anchor.new_full((1,), -1)
    scores = torch.zeros(1, device=anchor.device)

    frontier = anchor.new_zeros(1)  # the node that each row of `logits` belongs to
    for depth in range(1, shape.depth + 1):
        top = logits.float().nan_to_num().log_softmax(-1).topk(branching)
        child_tokens = top.indices.flatten()
        if draft_to_target_ids is not None:
            child_tokens = draft_to_target_ids[child_tokens]
        child_parents = frontier[:, None].expand(-1, branching).flatten()
        child_scores = (scores[frontier, None] + top.values).flatten()

        first_child = len(tokens)
        tokens = torch.cat([tokens, child_tokens])
        parents = torch.cat([parents, child_parents])
        scores = torch.cat([scores, child_scores])
        if depth == shape.depth:
            break

        if expansion_policy:
            to_expand = anchor.new_tensor(expansion_policy(top.values.exp().tolist()))
        else:
            # A child of this level's r-th best node survives pruning only if r + depth nodes fit in the tree.
            # So expanding more than `num_nodes - depth` nodes would be wasted.
            num_useful = min(branching, shape.num_nodes - depth)
            to_expand = child_scores.topk(num_useful).indices
        if len(to_expand) == 0:
            break

        frontier = first_child + to_expand
        logits = expand(child_tokens[to_expand], to_expand // branching)

    return _prune(
        tokens, parents, scores, num_nodes=shape.num_nodes, depth=depth, with_confidences=bool(expansion_policy)
    )


def _prune(
    tokens: Tensor, parents: Tensor, scores: Tensor, num_nodes: int, depth: int, with_confidences: bool
) -> Draft:
    """Returns the draft made of the anchor and the `num_nodes` other nodes with the best scores."""
    # No child outscores its parent, and a stable sort breaks ties in the parent's favour, so the result is connected.
    by_score = scores.argsort(descending=True, stable=True)
    kept = by_score[: num_nodes + 1].sort().values
    renumbered_parents = torch.searchsorted(kept, parents[kept]).masked_fill(kept == 0, -1)

    confidences = None
    if with_confidences:
        drafted = kept[1:]
        confidences = (scores[drafted] - scores[parents[drafted]]).exp()
    return Draft.tree(tokens[kept], renumbered_parents, depth, confidences)

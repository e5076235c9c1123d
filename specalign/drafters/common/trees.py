"""EAGLE-2's dynamic tree, for any drafter that can continue from a token of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from specalign.decoding.draft import Draft, ExpansionPolicy
from specalign.decoding.shapes import MAX_BRANCHING, DraftShape

# The tokens [nodes] of a level, and for each the row of the last logits that it came from -> their logits.
Expand = Callable[[Tensor, Tensor], Tensor]


def grow_tree(
    anchor: Tensor,
    logits: Tensor,
    expand: Expand,
    token_ids: Tensor | None,
    shape: DraftShape,
    expansion_policy: ExpansionPolicy | None,
) -> Draft:
    """Expands the likeliest nodes of each level, then keeps the likeliest of all. logits [1, any] are the anchor's.

    Children are chosen, not sampled, so the tree is verified by sample-and-match and may be pruned freely.
    """
    tokens, parents, scores = anchor, anchor.new_full((1,), -1), torch.zeros(1, device=anchor.device)
    frontier, width = anchor.new_zeros(1), min(MAX_BRANCHING, shape.num_nodes, logits.shape[-1])
    for depth in range(1, shape.depth + 1):
        best = logits.float().nan_to_num().log_softmax(-1).topk(width)
        children = best.indices.flatten() if token_ids is None else token_ids[best.indices.flatten()]
        child_scores, first_child = (scores[frontier, None] + best.values).flatten(), len(tokens)
        parents = torch.cat([parents, frontier[:, None].expand(-1, width).flatten()])
        tokens, scores = torch.cat([tokens, children]), torch.cat([scores, child_scores])
        if depth == shape.depth:
            break
        if expansion_policy:
            expanded = anchor.new_tensor(expansion_policy(best.values.exp().tolist()))
        else:
            # A child is kept only with its parent, that parent's betters and a node of each level above.
            expanded = child_scores.topk(min(width, shape.num_nodes - depth)).indices
        if not len(expanded):
            break
        frontier, logits = first_child + expanded, expand(children[expanded], expanded // width)
    # No child outscores its parent, and a stable sort breaks ties in the parent's favour: the result is connected.
    kept = scores.argsort(descending=True, stable=True)[: shape.num_nodes + 1].sort().values
    renumbered = torch.searchsorted(kept, parents[kept]).masked_fill(kept == 0, -1)
    confidences = (scores[kept[1:]] - scores[parents[kept[1:]]]).exp() if expansion_policy else None
    return Draft.tree(tokens[kept], renumbered, depth, confidences)

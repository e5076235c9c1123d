"""Computes the attention of training in plain PyTorch, with one softmax over a draft's context and its own keys."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specalign.kernels.anchor_inputs import AnchorInputs, Block, ContextRanges, own_scores


def attend(inputs: AnchorInputs, ranges: ContextRanges) -> Tensor:
    """Runs one block of anchors at a time. The backward pass computes each block's scores again."""
    outputs = [checkpoint(_attend_block, ranges, block, *inputs, use_reentrant=False) for block in ranges.blocks()]
    return torch.cat(outputs)


def _attend_block(
    ranges: ContextRanges,
    block: Block,
    queries: Tensor,
    context_keys: Tensor,
    context_values: Tensor,
    own_keys: Tensor,
    own_values: Tensor,
) -> Tensor:
    queries = queries[block.anchors]
    context_keys = context_keys[block.columns]
    grouped = queries.unflatten(2, (context_keys.shape[1], -1))

    context_scores = torch.einsum("askgd,ckd->askgc", grouped, context_keys) * queries.shape[-1] ** -0.5
    context_scores = context_scores.masked_fill(ranges.is_masked(block)[:, None, None, None], -torch.inf)
    scores = torch.cat([context_scores, own_scores(queries, own_keys[block.anchors])], dim=-1)

    weights = scores.softmax(-1).to(context_values.dtype)
    context_weights, own_weights = weights.split([len(context_keys), own_keys.shape[1]], dim=-1)
    from_context = torch.einsum("askgc,ckd->askgd", context_weights, context_values[block.columns])
    from_own = torch.einsum("askgo,aokd->askgd", own_weights, own_values[block.anchors])
    return (from_context + from_own).flatten(2, 3)

"""Attention masks for a draft tree."""

from typing import Any

import torch
from torch import Tensor

from specalign.target.architecture import attention_kinds


def chain_tree_mask(tokens: Tensor) -> Tensor:
    return tokens.new_ones(len(tokens), len(tokens), dtype=torch.bool).tril()


def visible_slots(tree_mask: Tensor, prefix: int | Tensor, width: int) -> Tensor:
    """[queries, width]. A query sees the first `prefix` slots, and those after them that its ancestry names."""
    offsets, num_nodes = torch.arange(width, device=tree_mask.device) - prefix, tree_mask.shape[1]
    return (offsets < 0) | (tree_mask[:, offsets.clamp(0, num_nodes - 1)] & (offsets < num_nodes))


def tree_attention_mask(
    config: Any, tree_mask: Tensor, positions: Tensor, prefix: int | Tensor, width: int, dtype: torch.dtype
) -> Any:
    """ancestry [nodes, nodes] says which nodes each node sees, besides the first `prefix` slots."""
    slots = torch.arange(width, device=positions.device)
    keys = torch.where(slots < prefix, slots, positions[(slots - prefix).clamp(0, len(positions) - 1)])
    return additive_mask(config, visible_slots(tree_mask, prefix, width), positions, keys, dtype)


def additive_mask(config: Any, visible: Tensor, positions: Tensor, keys: Tensor, dtype: torch.dtype) -> Any:
    """The [1, 1, queries, slots] mask, or one for each kind of layer where the model mixes them.

    Windows are measured between the `positions` of the queries and those of the `keys`, not between cache slots.
    """
    queries, masks = positions[:, None], {}
    for kind in attention_kinds(config):
        seen = visible
        if kind == "sliding_attention":
            seen = visible & (queries - keys < config.sliding_window)
        elif kind == "chunked_attention":
            seen = visible & (queries // config.attention_chunk_size == keys // config.attention_chunk_size)
        mask = torch.zeros(seen.shape, dtype=dtype, device=seen.device)
        masks[kind] = mask.masked_fill_(~seen, torch.finfo(dtype).min)[None, None]
    return masks if len(masks) > 1 else masks.popitem()[1]

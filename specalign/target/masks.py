"""Builds the attention masks with which a model verifies a draft tree.

A tree mask is a boolean [nodes, nodes] matrix. Entry [i, j] is true if node j is node i or one of its ancestors.
"""

from typing import Any

import torch
from torch import Tensor

from specalign.target.architecture import attention_kinds


def chain_tree_mask(tokens: Tensor) -> Tensor:
    """Returns the tree mask of a chain of these tokens, which is the causal mask."""
    num_nodes = len(tokens)
    return tokens.new_ones(num_nodes, num_nodes, dtype=torch.bool).tril()


def visible_slots(tree_mask: Tensor, prefix: int | Tensor, width: int) -> Tensor:
    """Returns which of `width` KV cache slots each query attends to, as booleans [queries, width].

    `tree_mask` is [queries, nodes], and the nodes fill the slots from `prefix` on. Every query attends to the first
    `prefix` slots, and to no slot after the last node.
    """
    num_nodes = tree_mask.shape[1]
    node_of_slot = torch.arange(width, device=tree_mask.device) - prefix

    is_in_prefix = node_of_slot < 0
    is_visible_node = tree_mask[:, node_of_slot.clamp(0, num_nodes - 1)] & (node_of_slot < num_nodes)
    return is_in_prefix | is_visible_node


def tree_attention_mask(
    config: Any, tree_mask: Tensor, positions: Tensor, prefix: int | Tensor, width: int, dtype: torch.dtype
) -> Any:
    """Returns the additive mask over `width` slots for a tree that follows `prefix` cached tokens.

    `positions` [nodes] are the positions of the tree's nodes in the sequence.
    """
    slots = torch.arange(width, device=positions.device)
    node_of_slot = (slots - prefix).clamp(0, len(positions) - 1)
    # In the prefix, a token's position is its slot.
    key_positions = torch.where(slots < prefix, slots, positions[node_of_slot])

    visible = visible_slots(tree_mask, prefix, width)
    return additive_mask(config, visible, positions, key_positions, dtype)


def additive_mask(config: Any, visible: Tensor, positions: Tensor, keys: Tensor, dtype: torch.dtype) -> Any:
    """Turns the booleans `visible` [queries, slots] into the additive [1, 1, queries, slots] mask of transformers.

    A model that mixes kinds of attention gets a dict with one mask for each kind. Sliding windows and chunks are
    measured in positions, not in slots: `positions` [queries] are those of the queries, and `keys` [slots] those of
    the keys.
    """
    query_positions = positions[:, None]
    key_positions = keys

    masks = {}
    for kind in attention_kinds(config):
        allowed = visible
        if kind == "sliding_attention":
            allowed = visible & (query_positions - key_positions < config.sliding_window)
        elif kind == "chunked_attention":
            chunk_size = config.attention_chunk_size
            allowed = visible & (query_positions // chunk_size == key_positions // chunk_size)

        mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
        mask.masked_fill_(~allowed, torch.finfo(dtype).min)
        masks[kind] = mask[None, None]

    if len(masks) > 1:
        return masks
    (only_mask,) = masks.values()
    return only_mask

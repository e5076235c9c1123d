"""Attention masks for a draft tree."""

from typing import Any

import torch
from torch import Tensor

from specalign.target.architecture import attention_kinds


def tree_mask(config: Any, ancestry: Tensor, positions: Tensor, prefix: int, dtype: torch.dtype) -> Any:
    """The additive [1, 1, nodes, prefix + nodes] mask, or one for each kind of layer where the model mixes them.

    ancestry [nodes, nodes] says which nodes each node sees. Windows are measured in positions, not cache slots.
    """
    visible = torch.cat([ancestry.new_ones(len(ancestry), prefix), ancestry], dim=1)
    queries = positions[:, None]
    keys = torch.cat([torch.arange(prefix, device=positions.device), positions])
    masks = {}
    for kind in attention_kinds(config):
        seen = visible
        if kind == "sliding_attention":
            seen = visible & (queries - keys < config.sliding_window)
        elif kind == "chunked_attention":
            seen = visible & (queries // config.attention_chunk_size == keys // config.attention_chunk_size)
        mask = torch.zeros(seen.shape, dtype=dtype, device=seen.device)
        masks[kind] = mask.masked_fill_(~seen, torch.finfo(dtype).min)[None, None]
    return masks if len(masks) > 1 else masks.popitem()[1]

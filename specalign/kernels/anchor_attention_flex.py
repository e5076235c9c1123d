"""Computes the attention of training with flex attention. No GPU has run this file.

One block mask serves every draft step and every layer of a batch, since all of them see the same context.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask

from specalign.kernels.anchor_inputs import AnchorInputs, ContextRanges, merge_own_keys
from specalign.utils.tensors import to_device

_TILE = 128  # the side of a square of the mask that flex attention computes or skips as a whole
_MIN_TILES = 2  # torch.compile would specialise a dimension of size 1, and compile again for it
# Each drafter's heads, each gradient mode, and none, one or more own keys are compiled apart. The default is 8.
_MAX_VARIANTS = 64


def attend(inputs: AnchorInputs, ranges: ContextRanges) -> Tensor:
    num_anchors, num_slots = inputs.queries.shape[:2]
    if num_slots not in ranges.block_masks:
        ranges.block_masks[num_slots] = make_block_mask(ranges, num_slots, len(inputs.context_keys))

    queries = _to_flex_layout(inputs.queries.flatten(0, 1))
    keys = _to_flex_layout(inputs.context_keys)
    values = _to_flex_layout(inputs.context_values)
    output, lse = _compiled(_attend_to_context)(queries, keys, values, ranges.block_masks[num_slots])

    def by_anchor(tensor: Tensor) -> Tensor:
        return tensor[0, :, : num_anchors * num_slots].transpose(0, 1).unflatten(0, (num_anchors, num_slots))

    merged, _ = _compiled(merge_own_keys)(inputs, by_anchor(output), by_anchor(lse))
    return merged


def make_block_mask(ranges: ContextRanges, num_slots: int, num_columns: int) -> BlockMask:
    """Lists the tiles to compute from the ranges themselves, so that no mask of [queries, columns] is ever built."""
    num_queries = _padded_length(len(ranges.starts) * num_slots)
    num_keys = _padded_length(num_columns)

    def by_query(bounds: NDArray) -> NDArray:
        # A padding query repeats the last range, since one that sees nothing has no softmax.
        repeated = bounds.repeat(num_slots)
        return np.pad(repeated, (0, num_queries - len(repeated)), mode="edge")

    starts = by_query(ranges.starts)
    ends = by_query(ranges.ends)

    # Both are [query tiles, key tiles]. The ranges ascend, so a tile's first and last queries have the extreme ones.
    tile_starts = np.arange(0, num_keys, _TILE)
    first = np.s_[::_TILE, None]
    last = np.s_[_TILE - 1 :: _TILE, None]
    is_needed = (tile_starts < ends[last]) & (tile_starts + _TILE > starts[first])
    is_unmasked = (tile_starts >= starts[last]) & (tile_starts + _TILE <= ends[first])

    device_starts = to_device(starts, ranges.device, torch.int32)
    device_ends = to_device(ends, ranges.device, torch.int32)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= device_starts[query]) & (key < device_ends[query])

    return BlockMask.from_kv_blocks(
        *_list_tiles(is_needed & ~is_unmasked, ranges.device),
        *_list_tiles(is_unmasked, ranges.device),
        BLOCK_SIZE=_TILE,
        mask_mod=sees,
    )


def _list_tiles(is_listed: NDArray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns, for each tile of queries, how many key tiles are listed, and all indices with the listed ones first."""
    counts = is_listed.sum(-1)
    indices = np.argsort(~is_listed, axis=-1, kind="stable")
    return to_device(counts[None, None], device, torch.int32), to_device(indices[None, None], device, torch.int32)


def _padded_length(length: int) -> int:
    return _TILE * max(_MIN_TILES, -(-length // _TILE))


def _to_flex_layout(tensor: Tensor) -> Tensor:
    """Turns [tokens, heads, head size] into [1, heads, padded tokens, head size]."""
    num_padding = _padded_length(len(tensor)) - len(tensor)
    return F.pad(tensor.transpose(0, 1), (0, 0, 0, num_padding)).contiguous()[None]


def _attend_to_context(queries: Tensor, keys: Tensor, values: Tensor, block_mask: BlockMask) -> Any:
    request = flex.AuxRequest(lse=True)  # needs PyTorch 2.9
    output, aux = flex.flex_attention(queries, keys, values, block_mask=block_mask, enable_gqa=True, return_aux=request)
    return output, aux.lse


@functools.cache
def _compiled(function: Any) -> Any:
    # With fullgraph, a failure to compile is an error. Eager flex attention would build every score.
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(cache_size_limit=_MAX_VARIANTS)(compiled)

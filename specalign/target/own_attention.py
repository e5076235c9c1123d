"""Shows a `SlotCache` to a model that keeps its own attention, as the left-padded cache that every model accepts.

This is the fallback for models that `slot_attention.py` cannot run. It copies the batch's keys and values in every
layer and reads the lengths on the host, so it is slower, and cannot be captured in a graph.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from specalign.target.architecture import attention_kinds
from specalign.target.cache import SlotCache
from specalign.target.step import Step
from specalign.target.step_cache import StepCache


class PaddedView(StepCache):
    """Presents each row's entries so that the new tokens of all rows are in the last columns."""

    def __init__(self, cache: SlotCache, step: Step, num_layers: int) -> None:
        layout = step.layout
        self.cache = cache
        self.step = step

        lengths = layout.lengths.tolist()
        self._longest = max(lengths)
        self._is_padded = min(lengths) < self._longest

        num_tokens = step.entries.shape[1]
        num_nodes = num_tokens if layout.tree_mask is None else layout.tree_mask.shape[2]
        self.width = self._longest + num_nodes
        self.num_earlier = self.width - num_tokens

        # [batch, width]: the entry that each column shows, which is negative in the padding.
        self._entries = torch.arange(self.width, device=cache.device) - (self._longest - layout.lengths[:, None])
        super().__init__(layers=[_LayerView(self, index) for index in range(num_layers)])

    def current_pass(self) -> tuple[SlotCache, Step]:
        return self.cache, self.step

    def attention_mask(self, config: Any, dtype: torch.dtype) -> Any:
        """Returns transformers' `attention_mask`: a 2D padding mask for chains, and additive 4D masks for trees."""
        layout = self.step.layout
        is_filled = self._entries >= 0
        if layout.tree_mask is None:
            return is_filled.long() if self._is_padded else None

        prefix_shape = (*layout.positions.shape, self._longest)
        visible = torch.cat([is_filled[:, None, : self._longest].expand(prefix_shape), layout.tree_mask], dim=-1)
        # The entries that a node sees are its whole sequence in order, so counting them gives their positions.
        key_positions = visible.cumsum(-1) - 1
        query_positions = layout.positions[..., None]

        masks = {}
        for kind in attention_kinds(config):
            allowed = visible
            if kind == "sliding_attention":
                allowed = visible & (query_positions - key_positions < config.sliding_window)
            elif kind == "chunked_attention":
                chunk_size = config.attention_chunk_size
                allowed = visible & (query_positions // chunk_size == key_positions // chunk_size)

            mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
            masks[kind] = mask.masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]

        if len(masks) > 1:
            return masks
        (only_mask,) = masks.values()
        return only_mask

    def gather(self, buffer: Tensor) -> Tensor:
        """Returns [batch, key heads, width, head size] from one of the cache's buffers."""
        layout = self.step.layout
        if layout.first_slot is not None and not self._is_padded:
            return buffer[layout.first_slot : layout.first_slot + len(layout.slots), :, : self.width]
        return buffer[layout.slots[:, None], :, self._entries.clamp(min=0)].transpose(1, 2)


class _LayerView(CacheLayerMixin):
    """Implements the interface of one cache layer that transformers calls."""

    is_sliding = False

    def __init__(self, view: PaddedView, index: int) -> None:
        super().__init__()
        self.is_initialized = True
        self._view = view
        self._index = index

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """Does nothing, since the slot cache allocates its own buffers."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        view = self._view
        all_keys, all_values = view.cache.write_layer(
            self._index, view.step, keys.transpose(1, 2), values.transpose(1, 2)
        )
        return view.gather(all_keys), view.gather(all_values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns the number of keys that the pass attends over, and the offset of the first."""
        return self._view.width, 0

    def get_seq_length(self) -> int:
        return self._view.num_earlier

    def get_max_length(self) -> int:
        return -1  # no limit

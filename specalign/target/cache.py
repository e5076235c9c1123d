"""A KV cache that writes in place and rolls back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


class _Layer(CacheLayerMixin):
    """Keys and values as [batch, heads, capacity, head size].

    Sliding-window layers keep their whole history too, and the mask hides it: a ring buffer would have overwritten
    what a rollback needs.
    """

    is_sliding = False

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.length = 0

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start, end = self.length, self.length + keys.shape[2]
        if end > self.keys.shape[2]:
            self.keys, self.values = (_grown(old, start, end + 64 + end // 4) for old in (self.keys, self.values))
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values
        self.length = end
        return self.keys[:, :, :end], self.values[:, :, :end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1


def _grown(buffer: Tensor, used: int, capacity: int) -> Tensor:
    grown = buffer.new_empty((*buffer.shape[:2], capacity, buffer.shape[3]))
    grown[:, :, :used] = buffer[:, :, :used]
    return grown


class KVCache(Cache):
    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_Layer)

    @property
    def length(self) -> int:
        return self.get_seq_length()

    def keep(self, prefix: int, path: Sequence[int] = ()) -> None:
        """Keeps the first `prefix` entries, followed by those at the offsets `path` after them."""
        end = prefix + len(path)
        layers = self._filled_layers()
        if list(path) != list(range(len(path))):
            slots = torch.tensor(path, device=layers[0].keys.device) + prefix
            for layer in layers:
                layer.keys[:, :, prefix:end] = layer.keys[:, :, slots]
                layer.values[:, :, prefix:end] = layer.values[:, :, slots]
        for layer in layers:
            layer.length = end

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Batch row i becomes old row `rows[i]`. Only rows that move are copied, and they must come from the tail."""
        for layer in self._filled_layers():
            for new, old in enumerate(rows):
                if new != old:
                    layer.keys[new], layer.values[new] = layer.keys[old], layer.values[old]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]

    def _filled_layers(self) -> list[_Layer]:
        return [layer for layer in self.layers if layer.is_initialized]

"""A KV cache that writes in place and rolls back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from specalign.kernels.graphs import Tensors


class CacheLayer(CacheLayerMixin):
    """Keys and values as [batch, heads, capacity, head size].

    Sliding-window layers keep their whole history too, and the mask hides it: a ring buffer would have overwritten
    what a rollback needs.
    """

    is_sliding = False

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.length = 0

    @property
    def buffers(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        self.is_initialized = True

    def reserve(self, capacity: int) -> None:
        if capacity > self.keys.shape[2]:
            self.keys, self.values = (_grown(old, self.length, capacity) for old in self.buffers)

    def extend(self, num_tokens: int) -> int:
        """Takes that many more slots, and returns where they end."""
        end = self.length + num_tokens
        if end > self.keys.shape[2]:
            self.reserve(end + 64 + end // 4)
        self.length = end
        return end

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start, end = self.length, self.extend(keys.shape[2])
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values
        return self.keys[:, :, :end], self.values[:, :, :end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1


def _grown(buffer: Tensor, used: int, capacity: int) -> Tensor:
    # Zeros, because attention multiplies even a masked slot by its weight of 0.
    grown = buffer.new_zeros((*buffer.shape[:2], capacity, buffer.shape[3]))
    grown[:, :, :used] = buffer[:, :, :used]
    return grown


class KVCache(Cache):
    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=CacheLayer)

    @property
    def length(self) -> int:
        return self.get_seq_length()

    def layer(self, index: int) -> CacheLayer:
        while len(self.layers) <= index:
            self.layers.append(CacheLayer())
        return self.layers[index]

    def filled_layers(self) -> list[CacheLayer]:
        return [layer for layer in self.layers if layer.is_initialized]

    def span(self, num_tokens: int) -> tuple[int | Tensor, int]:
        """For the next pass: the slot of its first token, and the number of slots that its attention is given."""
        return self.length, self.length + num_tokens

    def step(self, function: Callable[..., Tensors], tokens: Tensor, *arguments: Any) -> Tensors:
        """`function(cache, tokens, *arguments)`, which adds the tokens to that cache. `StaticCache` captures it."""
        return function(self, tokens, *arguments)

    def clear(self) -> None:
        """The memory stays, for the next request."""
        self.keep(0)

    def keep(self, prefix: int, path: Sequence[int] = ()) -> None:
        """Keeps the first `prefix` entries, followed by those at the offsets `path` after them.

        A chain's rollback copies nothing. In a tree, only the accepted nodes that are out of place move.
        """
        layers = self.filled_layers()
        if moves := [(prefix + old, prefix + new) for new, old in enumerate(path) if old != new]:
            self._move(torch.tensor(moves).to(layers[0].keys.device, non_blocking=True))
        for layer in layers:
            layer.length = prefix + len(path)

    def _move(self, moves: Tensor) -> Tensors:
        old, new = moves.unbind(1)
        for layer in self.filled_layers():
            for buffer in layer.buffers:
                buffer.index_copy_(2, new, buffer.index_select(2, old))
        return ()

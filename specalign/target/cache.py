"""The basic KV cache, which writes in place and can roll back rejected draft tokens.

A slot is an index along the token dimension of the keys and values. It differs from the token's position when the
cache holds a draft tree, padding or several sequences.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from specalign.kernels.graphs import Tensors

# A full layer grows to a quarter more than it needs, plus this many slots, so that it is seldom copied.
_MIN_SPARE_SLOTS = 64


class CacheLayer(CacheLayerMixin):
    """Holds one layer's keys and values as [batch, heads, capacity, head size]. The first `length` slots are filled.

    A sliding-window layer keeps its whole history too, and the attention mask hides the old part. A ring buffer would
    overwrite entries that a rollback needs.
    """

    is_sliding = False
    keys: Tensor
    values: Tensor

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.length = 0

    @property
    def buffers(self) -> tuple[Tensor, Tensor]:
        """The keys and the values, with their unfilled slots."""
        return self.keys, self.values

    def reserve(self, capacity: int) -> None:
        """Makes room for `capacity` slots in all. Growing moves the buffers to a new address."""
        if capacity > self.keys.shape[2]:
            self.keys = _grow(self.keys, self.length, capacity)
            self.values = _grow(self.values, self.length, capacity)

    def extend(self, num_tokens: int) -> int:
        """Counts `num_tokens` more slots as filled, and returns the new length. The caller writes them."""
        end = self.length + num_tokens
        if end > self.keys.shape[2]:
            self.reserve(end + _MIN_SPARE_SLOTS + end // 4)
        self.length = end
        return end

    # The methods below are the interface that transformers calls.

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """Makes empty buffers with the shape, dtype and device of these keys and values."""
        self.keys = keys[:, :, :0]
        self.values = values[:, :, :0]
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Appends the keys and values of new tokens, and returns those of all the filled slots."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)

        start = self.length
        end = self.extend(keys.shape[2])
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values
        return self.keys[:, :, :end], self.values[:, :, :end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns the number of keys that the next pass attends over, and the offset of the first."""
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1  # no limit


def _grow(buffer: Tensor, num_filled: int, capacity: int) -> Tensor:
    """Returns a buffer of `capacity` slots that starts with the filled slots of `buffer`."""
    batch_size, num_heads, _, head_size = buffer.shape
    # Attention multiplies a masked slot by a weight of 0, so a NaN in uninitialised memory would reach the output.
    grown = buffer.new_zeros((batch_size, num_heads, capacity, head_size))
    grown[:, :, :num_filled] = buffer[:, :, :num_filled]
    return grown


class KVCache(Cache):
    """A transformers cache that grows on demand, and can roll back to the accepted path of a draft."""

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=CacheLayer)

    @property
    def length(self) -> int:
        """The number of filled slots."""
        return self.get_seq_length()

    def layer(self, index: int) -> CacheLayer:
        """Returns the cache of decoder layer `index`, which is created on first use."""
        while len(self.layers) <= index:
            self.layers.append(CacheLayer())
        return self.layers[index]

    def filled_layers(self) -> list[CacheLayer]:
        """Returns the layers that a forward pass has written to."""
        return [layer for layer in self.layers if layer.is_initialized]

    def span(self, num_tokens: int) -> tuple[int | Tensor, int]:
        """Returns the first slot that a pass over `num_tokens` writes, and how many slots it attends over."""
        return self.length, self.length + num_tokens

    def step(self, function: Callable[..., Tensors], tokens: Tensor, *arguments: Any) -> Tensors:
        """Runs one decoding step, `function(cache, tokens, *arguments)`, which must append the tokens to that cache.

        Steps go through the cache so that `StaticCache` can capture and replay them.
        """
        return function(self, tokens, *arguments)

    def clear(self) -> None:
        """Empties the cache, and keeps its memory for the next request."""
        self.rollback(0)

    def rollback(self, prefix: int, path: Sequence[int] = ()) -> None:
        """Rolls back to the first `prefix` entries, followed by the entries at the offsets `path` after them.

        A chain's rollback copies nothing. In a tree, only the accepted nodes that are out of place move.
        """
        layers = self.filled_layers()

        moves = [(prefix + old, prefix + new) for new, old in enumerate(path) if old != new]
        if moves:
            device = layers[0].keys.device
            self._move_slots(torch.tensor(moves).to(device, non_blocking=True))

        for layer in layers:
            layer.length = prefix + len(path)

    def _move_slots(self, moves: Tensor) -> Tensors:
        """Copies entries in every layer. `moves` is [moves, 2]: the old slot, then the new one."""
        old_slots, new_slots = moves.unbind(1)
        for layer in self.filled_layers():
            for buffer in layer.buffers:
                buffer.index_copy_(2, new_slots, buffer.index_select(2, old_slots))
        return ()  # a function that is captured in a graph returns a tuple of tensors

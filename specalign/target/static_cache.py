"""A KV cache whose steps have fixed shapes and addresses, so that they can be compiled and captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from specalign.kernels.graphs import Capture, Graphs, Tensors
from specalign.target.cache import CacheLayer, KVCache

MIN_WIDTH = 512


class WindowLayer:
    """Ignores the layer index that it is given, so one compiled layer serves them all."""

    def __init__(self, layer: CacheLayer, slots: Tensor, width: int) -> None:
        self.keys, self.values, self.slots, self.width = layer.keys, layer.values, slots, width

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.slots, keys)
        self.values.index_copy_(2, self.slots, values)
        return self.keys[:, :, : self.width], self.values[:, :, : self.width]


class Window(Cache):
    """What a step sees of a cache: its first `width` slots. Only the device knows its own place among them."""

    def __init__(self, cache: KVCache, slots: Tensor, width: int) -> None:
        super().__init__(layers=[WindowLayer(layer, slots, width) for layer in cache.layers])
        self._start, self._width = slots[0], width

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._start

    def span(self, num_tokens: int) -> tuple[int | Tensor, int]:
        return self._start, self._width


class StaticCache(KVCache):
    """A step's width is a power of two, so a long answer needs few graphs and a short one reads few slots."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._graphs, self._capacity = Graphs(capture), 0

    def step(self, function: Callable[..., Tensors], tokens: Tensor, *arguments: Any) -> Tensors:
        layers, end = self.filled_layers(), self.length + len(tokens)
        if not layers:
            # Only a first pass shows what shape the keys have.
            return function(self, tokens, *arguments)
        width = max(MIN_WIDTH, 1 << (end - 1).bit_length())
        for layer in layers:
            layer.reserve(width)
        slots = torch.arange(self.length, end, device=tokens.device)
        outputs = self._run(self._in_window, function, slots, width, tokens, *arguments)
        self.keep(end)
        return outputs

    def clear(self) -> None:
        super().clear()
        # A value that overflowed in one request would get through the mask in the next.
        for layer in self.filled_layers():
            layer.keys.zero_()
            layer.values.zero_()

    def _in_window(self, function: Callable[..., Tensors], slots: Tensor, width: int, *arguments: Any) -> Tensors:
        return function(Window(self, slots, width), *arguments)

    def _move(self, moves: Tensor) -> Tensors:
        return self._run(super()._move, moves)

    def _run(self, function: Callable[..., Tensors], *arguments: Any) -> Tensors:
        # A cache that has grown has moved, and its graphs still point to the old place.
        if (capacity := self.filled_layers()[0].keys.shape[2]) != self._capacity:
            self._graphs.clear()
            self._capacity = capacity
        return self._graphs.run(function, *arguments)


def make_cache(capture: Capture | None) -> KVCache:
    return StaticCache(capture) if capture else KVCache()

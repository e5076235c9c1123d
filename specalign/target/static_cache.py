"""A KV cache whose steps have fixed shapes and addresses, so that they can be compiled and captured in CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from specalign.kernels.graphs import Capture, Graphs, Tensors
from specalign.target.cache import CacheLayer, KVCache

# The fewest slots that a step attends over. All shorter contexts share the graphs of this width.
MIN_WIDTH = 512


class StaticLayerView:
    """Stands in for the whole cache inside one compiled decoder layer.

    It ignores the layer index that attention passes, so the same compiled code serves every layer.
    """

    def __init__(self, layer: CacheLayer, slots: Tensor, width: int) -> None:
        self.keys = layer.keys
        self.values = layer.values
        self.slots = slots
        self.width = width

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Writes the new keys and values to `slots`, and returns the first `width` slots, filled or not."""
        self.keys.index_copy_(2, self.slots, keys)
        self.values.index_copy_(2, self.slots, values)
        return self.keys[:, :, : self.width], self.values[:, :, : self.width]


class StaticCacheView(Cache):
    """Gives one captured step a fixed-size view of a `StaticCache`: its first `width` slots.

    The step writes to `slots` [tokens]. They are a tensor on the device, so one graph serves any context length up to
    `width`.
    """

    def __init__(self, cache: KVCache, slots: Tensor, width: int) -> None:
        super().__init__(layers=[StaticLayerView(layer, slots, width) for layer in cache.layers])
        self._first_slot = slots[0]
        self._width = width

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._first_slot

    def span(self, num_tokens: int) -> tuple[int | Tensor, int]:
        """Returns the first slot that the step writes, and how many slots it attends over."""
        return self._first_slot, self._width


class StaticCache(KVCache):
    """Captures each shape of decoding step once, and replays it afterwards.

    A step attends over a power-of-two number of slots. So a long sequence needs few graphs, and a short one reads few
    slots.
    """

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._graphs = Graphs(capture)
        self._captured_capacity = 0

    def step(self, function: Callable[..., Tensors], tokens: Tensor, *arguments: Any) -> Tensors:
        """Runs `function(view, tokens, *arguments)` as a graph, where the view is a `StaticCacheView` of this cache."""
        layers = self.filled_layers()
        if not layers:
            # The buffers cannot be allocated until an eager pass has shown the shape of the keys.
            return function(self, tokens, *arguments)

        new_length = self.length + len(tokens)
        next_power_of_two = 1 << (new_length - 1).bit_length()
        width = max(MIN_WIDTH, next_power_of_two)
        for layer in layers:
            layer.reserve(width)

        slots = torch.arange(self.length, new_length, device=tokens.device)
        outputs = self._run_graph(self._call_with_view, function, slots, width, tokens, *arguments)

        # A graph writes the entries, but cannot advance the length that the host holds.
        self.rollback(new_length)
        return outputs

    def clear(self) -> None:
        super().clear()
        # Steps attend over unfilled slots too. An inf or NaN left by one request would get through the next one's mask.
        for layer in self.filled_layers():
            layer.keys.zero_()
            layer.values.zero_()

    def _call_with_view(self, function: Callable[..., Tensors], slots: Tensor, width: int, *arguments: Any) -> Tensors:
        return function(StaticCacheView(self, slots, width), *arguments)

    def _move_slots(self, moves: Tensor) -> Tensors:
        return self._run_graph(super()._move_slots, moves)

    def _run_graph(self, function: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """Replays the graph of this call, or captures it if there is none."""
        capacity = self.filled_layers()[0].keys.shape[2]
        if capacity != self._captured_capacity:
            # Growing moved the buffers, and the graphs still point to the old addresses.
            self._graphs.clear()
            self._captured_capacity = capacity
        return self._graphs.run(function, *arguments)


def make_cache(capture: Capture | None) -> KVCache:
    """Returns an empty cache, which captures its steps if `capture` is given."""
    return StaticCache(capture) if capture else KVCache()

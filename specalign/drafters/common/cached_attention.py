"""Gives a drafter's own layers attention over its slot cache."""

from typing import Any

from torch import Tensor

from specalign.kernels.attention import choose_attention
from specalign.kernels.attention_inputs import AttentionOptions
from specalign.target.cache import SlotCache
from specalign.target.placement import Placement
from specalign.target.step import Step


class CachedAttention:
    """Holds a drafter's cache, and the version of the attention op that fits its heads."""

    def __init__(self, config: dict[str, Any], placement: Placement, window: int | None = None) -> None:
        head_size = config["head_dim"]
        group_size = config["num_attention_heads"] // config["num_key_value_heads"]
        self.cache = SlotCache(placement.device)
        self.options = AttentionOptions(scale=head_size**-0.5, window=window)
        self._attention, self.kernel_path = choose_attention(placement.device, placement.dtype, head_size, group_size)
        self.cache.needs_finite_padding = self.kernel_path.name != "triton"

    def write(self, layer_index: int, step: Step, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores keys and values [..., key heads, head size], one for each token of the step. Returns the layer's."""
        shape = (*step.entries.shape, *keys.shape[-2:])
        return self.cache.write_layer(layer_index, step, keys.reshape(shape), values.reshape(shape))

    def attend(self, queries: Tensor, cached: tuple[Tensor, Tensor], step: Step) -> Tensor:
        """Attends from queries [..., heads, head size], one for each token of the step, and returns the same shape."""
        keys, values = cached
        by_sequence = queries.reshape(*step.entries.shape, *queries.shape[-2:])
        return self._attention(by_sequence, keys, values, step.layout, self.options).reshape(queries.shape)

"""Runs EAGLE-3's decoder layer as one native call on a CPU. `Eagle.forward` is its reference."""

import torch
from torch import Tensor

from specalign.drafters.methods.eagle.model import Eagle, Eagle3
from specalign.kernels.layer import FusedLayer, LayerCache, LayerStack, NativePass
from specalign.target.cache import SlotCache
from specalign.target.native_layers import linears_of
from specalign.target.step import Step


class NativeLayer:
    """Replaces `Eagle.forward` while drafting. The module's linear layers must already be native."""

    @staticmethod
    def unsupported_reason(module: Eagle) -> str | None:
        """Returns why this module's layer cannot run natively, or None if it can."""
        if not isinstance(module, Eagle3) or module.config.get("norm_before_residual"):
            return "the native one covers EAGLE-3 without norm_before_residual"
        return None

    def __init__(self, module: Eagle) -> None:
        assert isinstance(module, Eagle3)  # see `unsupported_reason`
        layer = module.midlayer
        attention = layer.self_attn

        norm_weights = [
            torch.cat([layer.input_layernorm.weight, layer.hidden_norm.weight]),
            layer.post_attention_layernorm.weight,
            getattr(attention.q_norm, "weight", None),  # only a Qwen3 layer has these two
            getattr(attention.k_norm, "weight", None),
        ]
        self._module = module
        self._fused_layer = FusedLayer(
            linears_of(layer), norm_weights, attention.head_dim, module.config["rms_norm_eps"]
        )
        # `Rotary` negates the first half of the sines. The kernel does that itself, so this undoes it.
        self._sine_signs = torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2)
        self._rotations = torch.empty(2, 0, attention.head_dim)  # the cosines and sines of each position

    def __call__(self, states: Tensor, tokens: Tensor, step: Step, cache: SlotCache, window: int | None) -> Tensor:
        """Maps the states [tokens, hidden] of a step's tokens to the next step's, and stores their keys and values."""
        if self._rotations.shape[1] < cache.capacity:
            cos, sin = self._module.rotary(torch.arange(cache.capacity))
            self._rotations = torch.stack([cos, sin * self._sine_signs])[:, :, 0]

        cos, sin = self._rotations.index_select(1, step.positions.flatten()).unbind()
        native_pass = NativePass(step.layout, cos, sin, cache.num_slots, cache.capacity)
        layer_input = torch.cat([self._module.embed(tokens, states), states], dim=-1)

        return self._module.next_states(self._stack(cache, window)(layer_input, native_pass))

    def _stack(self, cache: SlotCache, window: int | None) -> LayerStack:
        fused = self._fused_layer
        if (fused, window) not in cache.views:
            keys, values = cache.layer(0, fused.num_key_heads, fused.head_size, torch.float32)
            cache.views[fused, window] = LayerStack([fused], [LayerCache(keys, values, window)])
        return cache.views[fused, window]

"""On a CPU, drafts with EAGLE-3's layer as one native call. Its reference is `Eagle.forward`."""

import torch
from torch import Tensor

from specalign.drafters.methods.eagle.model import Eagle, Eagle3
from specalign.kernels.layer import FusedLayer
from specalign.target.cache import CacheLayer
from specalign.target.native_layers import linears_of, run_cached


class NativeLayer:
    def __init__(self, module: Eagle3) -> None:
        layer, attention = module.midlayer, module.midlayer.self_attn
        others = layer.post_attention_layernorm, attention.q_norm, attention.k_norm
        input_norms = torch.cat([layer.input_layernorm.weight, layer.hidden_norm.weight])
        norms = [input_norms, *(getattr(norm, "weight", None) for norm in others)]
        self._module = module
        self._fused = FusedLayer(linears_of(layer), norms, attention.head_dim, module.config["rms_norm_eps"])
        # The kernel gives the sines their signs itself.
        self._signs = torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2)

    def __call__(
        self, states: Tensor, tokens: Tensor, positions: Tensor, visible: Tensor, entries: CacheLayer
    ) -> Tensor:
        """states [rows, width] -> the next ones. visible is [rows, slots], these rows' own slots included."""
        cos, sin = (wave.transpose(0, 1) for wave in self._module.rotary(positions))
        joined = torch.cat([self._module.embed(tokens, states), states], dim=-1)
        states = run_cached(self._fused, joined[None], (cos, sin * self._signs), visible[None, None], entries)
        return self._module.leave(states[0])


def fuse(module: Eagle) -> NativeLayer | str:
    """Or why its layer stays as it is. The module's linear layers must be native."""
    if not isinstance(module, Eagle3) or module.config.get("norm_before_residual"):
        return "the native one covers EAGLE-3 without norm_before_residual"
    return NativeLayer(module)

"""A Llama or Qwen3 layer whose attention is supplied by the caller, under the tensor names that engines read."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.layer_config import rotary_frequencies

KeysAndValues = tuple[Tensor, Tensor]  # each [..., key heads, head size]
Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each [..., 1, head size]


def norm_if(is_wanted: object, width: int, config: dict[str, Any]) -> nn.Module:
    return nn.RMSNorm(width, config["rms_norm_eps"]) if is_wanted else nn.Identity()


class Rotary:
    """Not a module, so that casting a drafter leaves the frequencies in fp32."""

    def __init__(self, config: dict[str, Any]) -> None:
        with torch.device("cpu"):
            frequencies, self._amplitude = rotary_frequencies(config)
            self._frequencies = torch.cat([-frequencies, frequencies])

    def __call__(self, positions: Tensor) -> Rotation:
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[..., None, None] * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude


class Attention(nn.Module):
    """States are [..., width], and heads [..., heads, head size]."""

    def __init__(self, config: dict[str, Any], input_width: int) -> None:
        super().__init__()
        self.head_dim = config["head_dim"]
        query_width, key_width = (config[key] * self.head_dim for key in ("num_attention_heads", "num_key_value_heads"))
        self.q_proj = nn.Linear(input_width, query_width, bias=False)
        self.k_proj = nn.Linear(input_width, key_width, bias=False)
        self.v_proj = nn.Linear(input_width, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, config["hidden_size"], bias=False)
        has_norms = config["model_type"] == "qwen3"
        self.q_norm, self.k_norm = (norm_if(has_norms, self.head_dim, config) for _ in range(2))

    def queries(self, states: Tensor, rotation: Rotation) -> Tensor:
        return self._rotated(self._heads(self.q_proj(states)), self.q_norm, rotation)

    def keys_and_values(self, states: Tensor, rotation: Rotation) -> KeysAndValues:
        return self._rotated(self._heads(self.k_proj(states)), self.k_norm, rotation), self._heads(self.v_proj(states))

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_dim))

    def _rotated(self, heads: Tensor, norm: nn.Module, rotation: Rotation) -> Tensor:
        # Under autocast the heads are 16-bit, and the norm's weight is not.
        normed = norm(heads.to(norm.weight.dtype)) if isinstance(norm, nn.RMSNorm) else heads
        return torch.addcmul(normed * rotation[0], normed.roll(self.head_dim // 2, -1), rotation[1]).to(heads.dtype)


def attend_to_cache(queries: Tensor, cached: tuple[Tensor, Tensor], visible: Tensor | None) -> Tensor:
    """queries [rows, heads, head size] over a KV cache's [1, key heads, slots, head size]. visible is [rows, slots]."""
    return F.scaled_dot_product_attention(as_cached(queries), *cached, visible, enable_gqa=True)[0].transpose(0, 1)


def as_cached(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1)[None]


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))


class Layer(nn.Module):
    """Whoever owns it norms the attention's input, with the `input_norms` that it asks for."""

    def __init__(self, config: dict[str, Any], input_norms: tuple[str, ...]) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        for name in input_norms:
            self.add_module(name, nn.RMSNorm(width, eps))
        self.self_attn = Attention(config, max(1, len(input_norms)) * width)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = FeedForward(width, config["intermediate_size"])

    def forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        states = residual + self.self_attn.o_proj(attended.flatten(-2))
        return states + self.mlp(self.post_attention_layernorm(states))

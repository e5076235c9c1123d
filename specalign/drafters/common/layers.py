"""The parts of a Llama or Qwen3 decoder layer, under the tensor names that serving engines read.

The attention itself is left to the caller, because training attends over a whole batch and decoding over a KV cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.layer_config import rotary_frequencies

KeysAndValues = tuple[Tensor, Tensor]  # each [..., key heads, head size]
Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and signed sines, each [..., 1, head size]


def norm_if(is_wanted: object, width: int, config: dict[str, Any]) -> nn.Module:
    """Returns an RMSNorm if `is_wanted` is true, and otherwise the identity."""
    return nn.RMSNorm(width, config["rms_norm_eps"]) if is_wanted else nn.Identity()


class Rotary:
    """Computes RoPE's rotation at given positions. It is no `nn.Module`, so casting a drafter leaves it in fp32."""

    def __init__(self, config: dict[str, Any]) -> None:
        # The frequencies need real values even while the drafter is being built on the meta device.
        with torch.device("cpu"):
            frequencies, self._amplitude = rotary_frequencies(config)
            # Negating the first half puts the sign of `rotate_half` into the sines.
            self._frequencies = torch.cat([-frequencies, frequencies])

    def __call__(self, positions: Tensor) -> Rotation:
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[..., None, None] * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude


class Attention(nn.Module):
    """Projects states [..., input width] to queries, keys and values [..., heads, head size], and holds `o_proj`."""

    def __init__(self, config: dict[str, Any], input_width: int) -> None:
        super().__init__()
        self.head_dim = config["head_dim"]
        query_width = config["num_attention_heads"] * self.head_dim
        key_width = config["num_key_value_heads"] * self.head_dim

        self.q_proj = nn.Linear(input_width, query_width, bias=False)
        self.k_proj = nn.Linear(input_width, key_width, bias=False)
        self.v_proj = nn.Linear(input_width, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, config["hidden_size"], bias=False)

        has_qk_norm = config["model_type"] == "qwen3"
        self.q_norm = norm_if(has_qk_norm, self.head_dim, config)
        self.k_norm = norm_if(has_qk_norm, self.head_dim, config)

    def queries(self, states: Tensor, rotation: Rotation) -> Tensor:
        """Returns the queries, after QK norm and RoPE."""
        queries = self._split_heads(self.q_proj(states))
        return self._norm_and_rotate(queries, self.q_norm, rotation)

    def keys_and_values(self, states: Tensor, rotation: Rotation) -> KeysAndValues:
        """Returns the keys, after QK norm and RoPE, and the values."""
        keys = self._split_heads(self.k_proj(states))
        keys = self._norm_and_rotate(keys, self.k_norm, rotation)
        values = self._split_heads(self.v_proj(states))
        return keys, values

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_dim))

    def _norm_and_rotate(self, heads: Tensor, norm: nn.Module, rotation: Rotation) -> Tensor:
        normed = heads
        if isinstance(norm, nn.RMSNorm):
            # Under autocast the heads are 16-bit, and the norm's weight is not.
            normed = norm(heads.to(norm.weight.dtype))

        cosines, sines = rotation
        rotated = torch.addcmul(normed * cosines, normed.roll(self.head_dim // 2, -1), sines)
        return rotated.to(heads.dtype)


class FeedForward(nn.Module):
    """Applies Llama's gated MLP."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))


class DecoderLayer(nn.Module):
    """Holds one decoder layer. The caller applies `input_norms` and computes the attention, and `forward` the rest.

    `input_norms` names one RMSNorm for each tensor that is concatenated into the attention's input. With none, the
    attention reads one tensor that is not normed.
    """

    def __init__(self, config: dict[str, Any], input_norms: tuple[str, ...]) -> None:
        super().__init__()
        width = config["hidden_size"]
        eps = config["rms_norm_eps"]

        for name in input_norms:
            self.add_module(name, nn.RMSNorm(width, eps))

        num_inputs = max(1, len(input_norms))
        self.self_attn = Attention(config, input_width=num_inputs * width)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = FeedForward(width, config["intermediate_size"])

    def forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Adds the attention's output [..., heads, head size] and then the MLP's to the residual [..., width]."""
        states = residual + self.self_attn.o_proj(attended.flatten(-2))
        return states + self.mlp(self.post_attention_layernorm(states))

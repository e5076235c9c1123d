"""A Llama layer whose attention is supplied by the caller, under the tensor names that serving engines read."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.eagle.config import rotary_frequencies

# Queries, keys and values, each [batch, heads, rows, head size] -> the attended values, shaped as the queries.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# The lines and rows whose output is read. The others only give keys and values, and skip the feed-forward.
Places = tuple[Tensor, ...]


def norm_if(is_wanted: object, width: int, config: dict[str, Any]) -> nn.Module:
    return nn.RMSNorm(width, config["rms_norm_eps"]) if is_wanted else nn.Identity()


class Attention(nn.Module):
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
        # Not a buffer, so that casting the module leaves it in fp32.
        with torch.device("cpu"):
            self.frequencies, self.amplitude = rotary_frequencies(config)

    def forward(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        queries, keys, values = (
            projection(states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        self.frequencies = self.frequencies.to(states.device)
        # positions is [rows], or [batch, rows] when packed.
        angles = positions[..., None, :, None].float() * self.frequencies
        cos, sin = ((wave * self.amplitude).to(queries.dtype) for wave in (angles.cos(), angles.sin()))
        attended = attend(_rotate(self.q_norm(queries), cos, sin), _rotate(self.k_norm(keys), cos, sin), values)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    @torch.no_grad()
    def attend_to_self(self) -> None:
        """Starts with queries equal to keys. In EAGLE-3 a row's own token reaches the output only through attention."""
        keys = self.k_proj.weight.mul_(1.5).unflatten(0, (-1, self.head_dim))
        group = self.q_proj.out_features // self.k_proj.out_features
        self.q_proj.weight.copy_(keys.repeat_interleave(group, dim=0).flatten(0, 1))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], is_eagle3: bool) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        if is_eagle3:
            self.input_layernorm = nn.RMSNorm(width, eps)
            self.hidden_norm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, 2 * width if is_eagle3 else width)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = FeedForward(width, config["intermediate_size"])

    def forward(
        self, residual: Tensor, attention_input: Tensor, positions: Tensor, attend: Attend, wanted: Places | None
    ) -> Tensor:
        states = residual + self.self_attn(attention_input, positions, attend)
        if wanted is None:
            return states + self.mlp(self.post_attention_layernorm(states))
        change = self.mlp(self.post_attention_layernorm(states[wanted]))
        return states.index_put(wanted, states[wanted] + change)

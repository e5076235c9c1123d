"""Defines a block drafter's decoder layer, with and without DFlash 2's convolutions over the slots of a block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.layers import DecoderLayer

# The two convolutions around a sublayer, by their index in its weights.
_INPUT = 0
_OUTPUT = 1


class BlockLayer(DecoderLayer):
    """Runs on the states [blocks, block size, hidden]. The caller computes the attention."""

    input_layernorm: nn.RMSNorm

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config, input_norms=("input_layernorm",))

    def attention_input(self, residual: Tensor) -> Tensor:
        return self.input_layernorm(residual)


class DynamicConvolutions(nn.Module):
    """Holds the causal convolutions of one sublayer's input and output. Untrained, both are the identity.

    A slot's kernel is a fixed one for each channel, plus one for each group of channels that depends on the slot.
    """

    def __init__(self, hidden_size: int, num_taps: int, group_size: int) -> None:
        super().__init__()
        self._group_size = group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, num_taps, hidden_size))
        self.kernel_projection = nn.Linear(hidden_size, 2 * num_taps * hidden_size // group_size, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def group_kernels(self, sublayer_input: Tensor) -> Tensor:
        """Maps the normed input [blocks, slots, hidden] to kernels [blocks, slots, 2, taps, groups]."""
        return self.kernel_projection(sublayer_input).unflatten(-1, (*self.base_kernel.shape[:2], -1))

    def forward(self, states: Tensor, group_kernels: Tensor, side: int) -> Tensor:
        """Convolves states [blocks, slots, hidden] along each block. Tap j reads the slot that is j places earlier."""
        grouped = states.unflatten(-1, (-1, self._group_size))
        base_kernel = self.base_kernel[side].unflatten(-1, (-1, self._group_size))
        num_slots = states.shape[1]

        output = torch.zeros_like(grouped)
        for tap in range(min(len(base_kernel), num_slots)):
            earlier = F.pad(grouped[:, : num_slots - tap], (0, 0, 0, 0, tap, 0))
            output = output + (base_kernel[tap] + group_kernels[:, :, side, tap, :, None]) * earlier
        return output.flatten(-2)


class ConvolvedLayer(BlockLayer):
    """DFlash 2's layer, which convolves the input and the output of both its attention and its MLP."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        num_taps = config["dflash_config"]["conv_kernel_size"]
        group_size = config["dflash_config"]["conv_group_size"]
        self.attention_conv = DynamicConvolutions(config["hidden_size"], num_taps, group_size)
        self.mlp_conv = DynamicConvolutions(config["hidden_size"], num_taps, group_size)

    def attention_input(self, residual: Tensor) -> Tensor:
        normed = self.input_layernorm(residual)
        return self.attention_conv(normed, self.attention_conv.group_kernels(normed), _INPUT)

    def forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        kernels = self.attention_conv.group_kernels(self.input_layernorm(residual))
        states = residual + self.attention_conv(self.self_attn.o_proj(attended.flatten(-2)), kernels, _OUTPUT)

        normed = self.post_attention_layernorm(states)
        kernels = self.mlp_conv.group_kernels(normed)
        mlp_output = self.mlp(self.mlp_conv(normed, kernels, _INPUT))
        return states + self.mlp_conv(mlp_output, kernels, _OUTPUT)

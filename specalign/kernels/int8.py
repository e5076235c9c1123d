"""Quantises weights to int8, with one scale for each output."""

import torch
from torch import Tensor

# The config key that marks a draft model whose weights are quantised to int8 whenever it drafts.
INT8_KEY = "drafts_in_int8"

_INT8_MAX = 127
# Keeps the scale of an all-zero row above zero.
_MIN_MAGNITUDE = 2**-16


def to_int8(weight: Tensor, powers_of_two: bool = True) -> tuple[Tensor, Tensor]:
    """Quantises a weight [outputs, inputs]. Returns int8 values of the same shape, and their scales [outputs, 1].

    If the scales are `powers_of_two`, 16-bit floats hold the quantised weights exactly. Otherwise the error is smaller.
    """
    magnitudes = weight.float().abs().amax(1, keepdim=True).clamp(min=_MIN_MAGNITUDE)
    scales = magnitudes / _INT8_MAX
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    values = (weight / scales).round().clamp(-_INT8_MAX, _INT8_MAX).to(torch.int8)
    return values, scales


def rounded(weight: Tensor) -> Tensor:
    """Quantises a weight to int8, and converts it back to its dtype."""
    values, scales = to_int8(weight)
    return (values * scales).to(weight.dtype)

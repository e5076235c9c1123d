"""Weights rounded so that a byte holds each. Scales are powers of two, so 16-bit floats hold them exactly too."""

import torch
from torch import Tensor

INT8_KEY = "drafts_in_int8"  # in the config of a model that is rounded so whenever it drafts


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight [outputs, inputs] -> whole numbers of the same shape, and their scales [outputs, 1]."""
    scales = (weight.float().abs().amax(1, keepdim=True).clamp(min=2**-16) / 127).log2().ceil().exp2()
    return (weight / scales).round().clamp(-127, 127).to(torch.int8), scales


def rounded(weight: Tensor) -> Tensor:
    return torch.mul(*to_int8(weight)).to(weight.dtype)

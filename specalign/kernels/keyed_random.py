"""Computes random numbers from a seed and a counter, so that a whole batch with a seed for each row takes one draw."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specalign.utils.tensors import to_device

UNIFORM_BITS = 24  # as many as float32 holds exactly

_LOW_32_BITS = 0xFFFFFFFF
# Odd, and below 2**31, so that a product with 32 bits fits PyTorch's signed 64-bit integers.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def keyed_bits(seeds: NDArray[np.uint64], counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns SplitMix64's output for each seed and counter. NumPy's generators take only one seed at a time."""
    return _mix(_mix(seeds) + counters * np.uint64(0x9E3779B97F4A7C15))


def keyed_uniforms(seeds: NDArray[np.uint64], counters: NDArray, width: int, device: torch.device) -> Tensor:
    """Returns `width` numbers in [0, 1) for each seed and counter. Only one key for each row is made on the host."""
    keys = to_device((keyed_bits(seeds, counters.astype(np.uint64)) >> 32).astype(np.int64), device)
    # The steps are in place, since the tensor is twice the size of a batch's fp32 hidden states.
    bits = (keys[:, None] + torch.arange(width, device=device) * _MULTIPLIERS[1]).bitwise_and_(_LOW_32_BITS)
    for multiplier in _MULTIPLIERS:
        bits.bitwise_xor_(bits >> 16).mul_(multiplier).bitwise_and_(_LOW_32_BITS)
    return bits.bitwise_right_shift_(32 - UNIFORM_BITS).float().mul_(2.0**-UNIFORM_BITS)


def _mix(values: NDArray[Any]) -> NDArray[Any]:
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)

"""Gives the input and the tolerance of the checks that run when a model is loaded."""

import torch
from torch import Tensor


def probe_tokens(vocab_size: int, device: torch.device) -> Tensor:
    """Returns six token ids, spread over the vocabulary."""
    return torch.tensor([vocab_size * eighth // 8 for eighth in range(1, 7)]).to(device)


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Returns a relative difference between two sets of logits that rounding in `dtype` stays well below."""
    # The inputs of int8 weights. SmolLM2-135M's two kernels then differ by up to 6e-4.
    if dtype is torch.int16:
        return 1e-2
    has_16_bits = dtype.itemsize == 2
    return 0.1 if has_16_bits else 1e-3


def logits_agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether two sets of logits differ by no more than rounding in `dtype` explains."""
    if logits.shape != expected.shape:
        return False

    logits = logits.float().nan_to_num(neginf=0.0)
    expected = expected.float().nan_to_num(neginf=0.0)
    return bool((logits - expected).norm() <= rounding_tolerance(dtype) * expected.norm())

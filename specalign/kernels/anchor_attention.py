"""Computes the attention of training, in which a draft starts from every answer token of a packed batch.

Each draft attends to a range of context columns, and to the few keys of its own earlier steps. The fast versions run a
fused kernel over the context alone, and merge the draft's own keys into its softmax by log-sum-exp.

None of the versions loops over examples, and none keeps a tensor of [anchors, columns].
"""

import functools
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from specalign.kernels import anchor_attention_cpu, anchor_attention_flex, anchor_attention_reference
from specalign.kernels.anchor_inputs import AnchorInputs, ContextRanges
from specalign.kernels.path import KernelPath
from specalign.utils.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

AnchorAttention = Callable[[AnchorInputs, ContextRanges], Tensor]
"""Returns the attention's output, shaped like the queries."""

_TRIAL_TOLERANCE = 0.03  # the relative error that 16-bit inputs may cause


@functools.cache
def choose_anchor_attention(
    device: torch.device, dtype: torch.dtype, head_size: int
) -> tuple[AnchorAttention, KernelPath]:
    """Returns the fused version for this device if it agrees with the reference there, and otherwise the reference."""
    fused: AnchorAttention = anchor_attention_cpu.attend if device.type == "cpu" else anchor_attention_flex.attend
    name = "flash" if device.type == "cpu" else "flex"

    try:
        # The second shape shows a compiled kernel that works for only one.
        agrees = all(_agrees_with_reference(fused, device, dtype, head_size, length) for length in (150, 300))
    except Exception as error:  # it may come from Inductor, Triton, the driver, or a PyTorch that lacks the op
        return anchor_attention_reference.attend, KernelPath("reference", f"{name} did not run: {first_line(error)}")

    if not agrees:
        return anchor_attention_reference.attend, KernelPath("reference", f"{name} disagrees with it on this device")
    return (fused if device.type == "cpu" else _UntilItFails(fused)), KernelPath(name)


class _UntilItFails:
    """Runs a kernel that is compiled again for each drafter's heads, and the reference from the first failure on."""

    def __init__(self, fused: AnchorAttention) -> None:
        self._attend = fused

    def __call__(self, inputs: AnchorInputs, ranges: ContextRanges) -> Tensor:
        try:
            return self._attend(inputs, ranges)
        except Exception as error:  # it may come from Dynamo, Inductor or Triton
            if is_out_of_memory(error) or self._attend is anchor_attention_reference.attend:
                raise
            log.warning("Flex attention failed, so training goes on with the reference: %s", first_line(error))
            self._attend = anchor_attention_reference.attend
            return self._attend(inputs, ranges)


def _agrees_with_reference(
    fused: AnchorAttention, device: torch.device, dtype: torch.dtype, head_size: int, length: int
) -> bool:
    """Compares the output and every gradient, on two examples of `length` columns."""
    columns = np.arange(2 * length)
    ranges = ContextRanges(starts=columns - columns % length, ends=columns + 1, device=device)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(2 * length, *shape, head_size, generator=generator).to(device, dtype)

    def output_and_gradients(attend: AnchorAttention) -> list[Tensor]:
        output = attend(inputs, ranges)
        return [output, *torch.autograd.grad(output, inputs, output_gradient)]

    # The trial may run inside a step, whose gradient mode and autocast must not reach it.
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        tensors = [draw(1, 4), draw(2), draw(2), draw(3, 2), draw(3, 2)]
        inputs = AnchorInputs(*[tensor.requires_grad_() for tensor in tensors])
        output_gradient = draw(1, 4)
        pairs = zip(output_and_gradients(fused), output_and_gradients(anchor_attention_reference.attend), strict=True)
        return all((found - expected).float().norm() <= _TRIAL_TOLERANCE * expected.norm() for found, expected in pairs)

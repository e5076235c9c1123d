"""Compiles the parts of a drafter's training step that lie between attention and the loss.

Those two are fused kernels already. The parts are compiled for any number of tokens, so no batch needs padding.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from specalign.drafters.module import DrafterModule
from specalign.kernels.path import KernelPath
from specalign.utils.errors import first_line, require


def compile_step(module: DrafterModule, is_requested: bool | None, device: torch.device) -> KernelPath:
    """Applies `train.compile`, where None means on a GPU only, and returns how the step runs."""
    methods = module.compilable()
    if is_requested is False:
        return KernelPath("eager", "as requested")
    if not methods:
        return KernelPath("eager", "this method has no compiled step")
    if is_requested is None and device.type == "cpu":
        return KernelPath("eager", "only a GPU's is compiled, unless train.compile=true")

    if reason := _inductor_unsupported_reason(device):
        require(not is_requested, f"train.compile=true cannot run: {reason}")
        return KernelPath("eager", reason)

    for method in methods:
        setattr(method.__self__, method.__name__, _compiled_for_training(method))
    return KernelPath("compiled")


def _compiled_for_training(method: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(method, dynamic=True)

    def run(*arguments: Any) -> Any:
        # Validation is short, and would compile everything a second time.
        return compiled(*arguments) if torch.is_grad_enabled() else method(*arguments)

    return run


@functools.cache
def _inductor_unsupported_reason(device: torch.device) -> str | None:
    """Compiles one small function, so that a missing compiler shows before training does."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # it may come from Inductor, Triton or the C++ compiler
        return f"torch.compile failed: {first_line(error)}"
    return None

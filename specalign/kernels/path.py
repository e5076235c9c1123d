"""No silent fallback: a kernel's name travels with the reason for it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from specalign.utils.errors import first_line

LINEAR_KERNELS = ("auto", "native", "onednn", "stock")


@dataclass(frozen=True)
class KernelPath:
    name: str
    reason: str | None = None  # why a faster one is not used

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


def triton_unsupported_reason(agrees_with_reference: Callable[[], bool]) -> str | None:
    """Triton builds a launcher on first use, which fails on a node without a compiler or with an old driver."""
    if importlib.util.find_spec("triton") is None:
        return "the fused kernel needs Triton, which is not installed"
    try:
        return None if agrees_with_reference() else "the fused kernel disagrees with the reference on this device"
    except Exception as error:  # Triton raises its own errors, a compiler's and the driver's
        return f"the fused kernel did not launch: {first_line(error)}"

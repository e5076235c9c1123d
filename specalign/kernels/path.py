"""Records which version of an op runs and why, so that no fallback to a slower one is silent."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from specalign.utils.errors import first_line

# The choices of `target.linear_kernel`.
LINEAR_KERNELS = ("auto", "native", "onednn", "stock")


@dataclass(frozen=True)
class KernelPath:
    """Names the version of an op that runs, such as "triton" or "pytorch"."""

    name: str
    reason: str | None = None  # why a faster version is not used

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


def triton_unsupported_reason(agrees_with_reference: Callable[[], bool]) -> str | None:
    """Tries a Triton kernel by calling `agrees_with_reference`, and returns why it cannot be used, or None if it can.

    The kernel must really run: Triton builds a launcher on first use, which fails with no compiler or an old driver.
    """
    if importlib.util.find_spec("triton") is None:
        return "the fused kernel needs Triton, which is not installed"

    try:
        agrees = agrees_with_reference()
    except Exception as error:  # it may come from Triton, the compiler or the driver
        return f"the fused kernel did not launch: {first_line(error)}"
    return None if agrees else "the fused kernel disagrees with the reference on this device"

"""Defines the `target` section of the config. The defaults are in conf/config.yaml. Nothing here imports torch."""

import re
from dataclasses import dataclass

from specalign.kernels.path import LINEAR_KERNELS
from specalign.utils.errors import require, require_choice

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
LAYER_KERNELS = ("auto", "native", "compiled", "stock")


@dataclass
class TargetSettings:
    """Says which model is the target, and with which device, dtype and kernels it runs."""

    model: str | None  # a folder or a Hub id
    revision: str | None
    engine: str  # who runs the decoder layers
    device: str
    dtype: str
    linear_kernel: str
    layer_kernel: str
    shard: bool | None  # None decides from the model's size and the device's memory
    trust_remote_code: bool

    @property
    def runs_in_vllm(self) -> bool:
        return self.engine == "vllm"

    def check(self, section: str) -> None:
        """Raises `UserError` for a value that is wrong on any machine. `section` is the keys' prefix in messages."""
        require_choice(f"{section}.engine", self.engine, ["transformers", "vllm"])
        require(not (self.runs_in_vllm and self.dtype == "float64"), f"vLLM has no {section}.dtype=float64.")
        require_choice(f"{section}.dtype", self.dtype, DTYPES)
        require_choice(f"{section}.linear_kernel", self.linear_kernel, LINEAR_KERNELS)
        require_choice(f"{section}.layer_kernel", self.layer_kernel, LAYER_KERNELS)
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device),
            f"{section}.device={self.device} is not available. Choose one of: auto, cpu, cuda, cuda:N.",
        )

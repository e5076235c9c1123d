"""Which model, and how it computes. The defaults are in conf/config.yaml; nothing here imports torch."""

import re
from dataclasses import dataclass

from specalign.kernels.path import LINEAR_KERNELS
from specalign.utils.errors import require, require_choice

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
LAYER_KERNELS = ("auto", "native", "compiled", "stock")


@dataclass
class TargetSettings:
    model: str | None
    revision: str | None
    device: str
    dtype: str
    linear_kernel: str
    layer_kernel: str
    shard: bool | None
    trust_remote_code: bool

    def check(self, section: str) -> None:
        for key, choices in {"dtype": DTYPES, "linear_kernel": LINEAR_KERNELS, "layer_kernel": LAYER_KERNELS}.items():
            require_choice(f"{section}.{key}", getattr(self, key), choices)
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device),
            f"{section}.device={self.device} is not available. Choose one of: auto, cpu, cuda, cuda:N.",
        )

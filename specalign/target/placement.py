"""Chooses the device, the dtype and the kernels with which a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specalign.distributed.process_group import ProcessGroup
from specalign.kernels.linear import LinearPath, choose_linear_path
from specalign.kernels.path import KernelPath
from specalign.target.settings import DTYPES, LAYER_KERNELS
from specalign.target.source import ModelSource
from specalign.target.weight_files import commonest_float_dtype
from specalign.utils.errors import require_choice

# Names of a drafter path, which reports store.
COMPRESSED = "compressed"
PARTLY_COMPRESSED = "partly compressed"


@dataclass(frozen=True)
class Placement:
    """Says where and how a model computes. A drafter shares its target's placement."""

    device: torch.device
    dtype: torch.dtype
    linear: LinearPath  # the kernel of the linear layers
    layer_kernel: str  # as requested; `ModelRunner.layer_path` says which one the loaded model got
    sharded_over: ProcessGroup | None = None  # only the target is ever sharded
    compresses_drafters: bool = False  # as requested; `drafter_path` says whether they are

    @classmethod
    def choose(
        cls, source: ModelSource, device: str = "auto", dtype: str = "auto", linear: str = "auto", layers: str = "auto"
    ) -> "Placement":
        """Checks the settings against this machine, and resolves `auto` for the device, dtype and linear kernel."""
        require_choice("target.dtype", dtype, DTYPES)
        require_choice("target.layer_kernel", layers, LAYER_KERNELS)

        torch_device = _choose_device(device)
        torch_dtype = _choose_dtype(dtype, torch_device, source)
        linear_path = choose_linear_path(linear, torch_device, torch_dtype)
        return cls(device=torch_device, dtype=torch_dtype, linear=linear_path, layer_kernel=layers)

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype to which the linear layers may round their inputs."""
        may_have_int8 = self.linear.name == "native" and (self.linear.takes_int8 or self.linear.rounds_to_int8)
        return torch.int16 if may_have_int8 else self.dtype

    @property
    def drafter_path(self) -> KernelPath:
        """Says whether drafters run with int8 weights and a shortlist for the LM head, or as they are stored."""
        if self.linear.name != "native":
            return KernelPath("stored", "only the native CPU kernel reads int8")
        return KernelPath(COMPRESSED) if self.compresses_drafters else KernelPath("stored", "as requested")

    def drafter_path_given(self, reasons: Sequence[str | None]) -> KernelPath:
        """Returns `drafter_path` for some drafters. `reasons` says of each why it cannot be compressed, or is None."""
        if self.drafter_path.name != COMPRESSED or not any(reasons):
            return self.drafter_path
        return KernelPath("stored" if all(reasons) else PARTLY_COMPRESSED, next(filter(None, reasons)))

    @property
    def drafter_linear(self) -> LinearPath:
        """The kernel of a drafter's linear layers."""
        return replace(self.linear, rounds_to_int8=self.drafter_path.name == COMPRESSED)

    def sharded(self, process_group: ProcessGroup) -> "Placement":
        """Returns this placement with the layers split over the ranks, which rules out packed linear kernels."""
        return replace(self, linear=LinearPath("stock", "the target is sharded"), sharded_over=process_group)


def stored_dtype(source: ModelSource) -> torch.dtype:
    """Returns the dtype in which the weights are saved: the config's or, where it names none, the files' own."""
    for config in (source.config, source.text_config):
        if isinstance(config.dtype, torch.dtype):
            return config.dtype

    # `stage=plan` may have no files. The unquantised tensors of a quantised model are then taken to be bf16.
    return commonest_float_dtype(source.folder) or (torch.bfloat16 if source.is_quantised else torch.float32)


def _choose_device(requested: str) -> torch.device:
    if requested == "auto":
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    require_choice("target.device", requested, _available_devices())

    if requested == "cuda":
        return torch.device(f"cuda:{torch.cuda.current_device()}")
    return torch.device(requested)


def _available_devices() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cpu", "cuda", *gpus] if gpus else ["cpu"]


def _choose_dtype(requested: str, device: torch.device, source: ModelSource) -> torch.dtype:
    if requested != "auto":
        return getattr(torch, requested)
    # Many CPUs multiply 16-bit matrices far more slowly than float32 ones.
    return torch.float32 if device.type == "cpu" else stored_dtype(source)

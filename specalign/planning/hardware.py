"""Describes the devices that a memory estimate is for."""

from dataclasses import dataclass

import torch

from specalign.config.schema import Config
from specalign.distributed.process_group import ProcessGroup
from specalign.target.placement import Placement, stored_dtype
from specalign.target.sizes import device_bytes
from specalign.target.source import ModelSource


@dataclass(frozen=True)
class Hardware:
    """Describes the ranks of a run, each of which has one device."""

    device_type: str  # "cpu" or "cuda"
    num_ranks: int
    memory_bytes: float  # of one rank
    dtype: torch.dtype  # that the target computes in
    packs_bf16: bool  # whether the native CPU kernel keeps the linear layers' weights packed in bf16

    @property
    def is_cpu(self) -> bool:
        return self.device_type == "cpu"


def choose_hardware(config: Config, target: ModelSource, process_group: ProcessGroup) -> Hardware:
    """Returns the GPUs of the section `plan` if it names any, and otherwise the devices that this command runs on."""
    if config.plan.names_gpus:
        return _planned_gpus(config, target, config.plan.gpus or 1)
    return local_hardware(config, target, process_group)


def local_hardware(config: Config, target: ModelSource, process_group: ProcessGroup) -> Hardware:
    """Returns the devices that this command runs on."""
    settings = config.target
    placement = Placement.choose(target, settings.device, settings.dtype, settings.linear_kernel)
    packs_bf16 = placement.linear.name == "native" and stored_dtype(target) == torch.bfloat16 and not target.adapter
    return Hardware(
        device_type=placement.device.type,
        num_ranks=process_group.size,
        memory_bytes=device_bytes(placement.device, process_group.local_size),
        dtype=placement.dtype,
        packs_bf16=packs_bf16,
    )


def _planned_gpus(config: Config, target: ModelSource, num_gpus: int) -> Hardware:
    if config.target.dtype == "auto":
        dtype = stored_dtype(target)
    else:
        # This machine may have no GPU, and an explicit dtype is the same on every device.
        dtype = Placement.choose(target, "cpu", config.target.dtype).dtype

    return Hardware(
        device_type="cuda",
        num_ranks=num_gpus,
        memory_bytes=config.plan.gpu_memory_gb * 1e9,
        dtype=dtype,
        packs_bf16=False,
    )

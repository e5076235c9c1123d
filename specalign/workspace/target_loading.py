"""Chooses the device, dtype and sharding of a run's target, and loads it there."""

import logging

from specalign.distributed.process_group import ProcessGroup
from specalign.target.placement import Placement
from specalign.target.quantisation import is_dequantised
from specalign.target.runner import ModelRunner
from specalign.target.settings import TargetSettings
from specalign.target.sizes import device_bytes, should_shard, weight_bytes
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.memory import release_memory

log = logging.getLogger(__name__)


def choose_placement(source: ModelSource, settings: TargetSettings, process_group: ProcessGroup) -> Placement:
    """Checks the device settings, and decides whether the ranks shard the target. Every rank must call it."""
    require(
        process_group.size == 1 or ":" not in settings.device,
        f"target.device={settings.device} would put {process_group.size} ranks on one card. Use auto.",
    )
    placement = Placement.choose(source, settings.device, settings.dtype, settings.linear_kernel, settings.layer_kernel)
    if process_group.size == 1:
        return placement
    if placement.device.type == "cuda":
        process_group.require_distinct_gpus(placement.device)

    is_sharded = settings.shard
    if settings.runs_in_vllm:
        is_sharded = False  # vLLM's own parallelism divides the layers
    elif is_sharded is None:
        memory_by_rank = process_group.gather(device_bytes(placement.device, process_group.local_size))
        is_sharded = should_shard(source, placement.dtype, min(memory_by_rank))
    if not is_sharded:
        return placement

    require(
        not source.is_quantised,
        f"{source.name} is quantised and cannot be sharded. Set target.shard=false, or give its 16-bit form.",
    )
    return placement.sharded(process_group)


def load_target(source: ModelSource, placement: Placement, process_group: ProcessGroup) -> ModelRunner:
    """Loads the target's weights, and logs which kernels run them."""
    if not placement.sharded_over:
        _require_memory(source, placement, process_group)

    location = _describe_placement(source, placement, process_group)
    log.info("Loading %s %s; linear layers: %s.", source.name, location, placement.linear)
    target = ModelRunner.load(source, placement)

    scope = " in decoding, and stock in training" if target.layer_path.name == "compiled" else ""
    log.info("Decoder layers: %s%s; attention: %s.", target.layer_path, scope, target.attention_path)
    release_memory()
    return target


def dtype_name(placement: Placement) -> str:
    """Returns the dtype as `target.dtype` spells it."""
    return str(placement.dtype).removeprefix("torch.")


def _require_memory(source: ModelSource, placement: Placement, process_group: ProcessGroup) -> None:
    """Refuses a target that cannot fit. On a CPU, the system would otherwise kill the process with no message."""
    needed = weight_bytes(source, placement.dtype, loaded_on=placement.device)
    available = device_bytes(placement.device, process_group.local_size)
    require(
        needed < available,
        f"{source.name} needs {needed / 1e9:.1f} GB in {dtype_name(placement)}, and {placement.device} has "
        f"{available / 1e9:.1f} GB. Use a quantised or smaller target, target.dtype=bfloat16, or several ranks with "
        "target.shard=true.",
    )


def _describe_placement(source: ModelSource, placement: Placement, process_group: ProcessGroup) -> str:
    description = f"on {placement.device} in {dtype_name(placement)}"
    if source.is_quantised:
        is_expanded = is_dequantised(source, placement.device)
        description += ", dequantised by transformers" if is_expanded else " around its own quantised layers"
    if process_group.size > 1:
        layout = "sharded over" if placement.sharded_over else "whole on each of"
        description += f", {layout} {process_group.size} ranks"
    return description

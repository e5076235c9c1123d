"""Searches for settings under which a run fits in memory, without changing what it computes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from specalign.config.schema import Config
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.planning.hardware import Hardware
from specalign.planning.memory import Phase, estimate_memory
from specalign.planning.planned_run import PlannedRun

_USABLE_FRACTION = 0.9  # of a device's memory, since the allocator wastes some
_SMALL_LOSS_CHUNK = 64  # tokens

Changes = dict[str, Any]  # new values, by dotted config key


@dataclass(frozen=True)
class MemoryAdvice:
    """Says whether a run can fit in memory, and with which changes. A run that fits as it is needs none."""

    can_fit: bool
    changes: Changes


def advise_on_memory(run: PlannedRun, hardware: Hardware) -> MemoryAdvice:
    """Applies remedies to the phase that needs most memory, until every phase fits or no remedy helps."""
    changes: Changes = {}
    while True:
        phases = estimate_memory(run, hardware)
        largest = max(phases, key=lambda phase: phase.peak_bytes)
        if largest.peak_bytes <= _USABLE_FRACTION * hardware.memory_bytes:
            return MemoryAdvice(can_fit=True, changes=changes)

        remedy = _first_remedy_that_helps(run, hardware, phase_index=phases.index(largest))
        if remedy is None:
            return MemoryAdvice(can_fit=False, changes={})
        run = _with_changes(run, remedy)
        changes |= remedy


def _first_remedy_that_helps(run: PlannedRun, hardware: Hardware, phase_index: int) -> Changes | None:
    before = estimate_memory(run, hardware)[phase_index]
    for remedy in _remedies(run.config, before.phase):
        after = estimate_memory(_with_changes(run, remedy), hardware)[phase_index]
        if after.peak_bytes < before.peak_bytes:
            return remedy
    return None


def _remedies(config: Config, phase: Phase) -> Iterator[Changes]:
    """Yields the changes that may lower a phase's memory, starting with those that cost the least speed."""
    batch_size = config.generate.batch_size or CPU_BATCH_SIZE
    if phase is Phase.GENERATE and batch_size > 1:
        yield {"generate.batch_size": batch_size // 2}
    if phase is Phase.EVALUATE:
        yield {"eval.max_loaded": 1}
    yield {"train.batch_size": 1, "train.accumulation_steps": config.train.rows_per_step}
    yield {"train.gradient_checkpointing": True}
    yield {"train.loss_chunk_size": min(config.train.loss_chunk_size, _SMALL_LOSS_CHUNK)}
    yield {"train.strategy": "zero2", "train.offload_optimizer": True}
    yield {"target.shard": True}


def _with_changes(run: PlannedRun, changes: Changes) -> PlannedRun:
    config = copy.deepcopy(run.config)
    for key, value in changes.items():
        config.set(key, value)
    return replace(run, config=config)

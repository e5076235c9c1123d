"""Runs a training to its end: shows progress, validates, saves checkpoints, and stops on a signal."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from tqdm import tqdm

from specalign.data.example import Example
from specalign.distributed.process_group import ProcessGroup
from specalign.drafters.formats.manifest import Validation
from specalign.training.checkpoints import CheckpointWriter
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule
from specalign.training.tracking import Tracker
from specalign.utils.signals import stop_when_ready

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SaveRequest:
    """Holds the reasons to save a checkpoint outside the schedule."""

    stop_signals: list[int]
    is_overdue: bool  # `train.save_minutes` have passed since the last checkpoint


def fit(
    trainer: Trainer,
    rows: Sequence[Example],
    validation_rows: Sequence[Example],
    schedule: Schedule,
    chain_length: int,
    tracker: Tracker,
    writer: CheckpointWriter,
) -> None:
    """Trains from the trainer's present step. On a signal, it saves a checkpoint and raises `Stopped` on every rank."""
    save_interval_seconds = 60 * trainer.settings.save_minutes
    last_save_time = time.monotonic()

    with stop_when_ready() as signals, _progress_bar(trainer, schedule, writer.name) as progress_bar:
        for step, metrics in trainer.steps(rows, schedule):
            progress_bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            progress_bar.update()

            is_overdue = time.monotonic() - last_save_time > save_interval_seconds
            request = _merge_across_ranks(_SaveRequest(signals[:1], is_overdue), trainer.process_group)
            is_scheduled = schedule.saves_at(step)
            if not (is_scheduled or request.stop_signals or request.is_overdue):
                tracker.log({"train": metrics}, step)
                continue

            with trainer.optimiser.gathered_weights():
                validation = _validate(trainer, validation_rows, chain_length) if is_scheduled else None
                tracker.log({"train": metrics, "validation": asdict(validation) if validation else {}}, step)
                _save(trainer, writer, validation, is_last=step == schedule.num_steps)
            last_save_time = time.monotonic()

            if request.stop_signals:
                log.info("%s is saved at step %d.", writer.name, step)
                signals[:] = request.stop_signals  # so that the ranks that received no signal stop too
                break


def _progress_bar(trainer: Trainer, schedule: Schedule, name: str) -> tqdm:
    return tqdm(
        total=schedule.num_steps,
        initial=trainer.progress.step,
        desc=name,
        unit="step",
        smoothing=0,
        mininterval=1,
        disable=not trainer.process_group.is_main,
    )


def _merge_across_ranks(request: _SaveRequest, process_group: ProcessGroup) -> _SaveRequest:
    """Combines the requests of all ranks, which must save and stop after the same step.

    A signal may reach only one rank, or each rank at a different moment.
    """
    requests = process_group.gather(request)
    return _SaveRequest(
        stop_signals=[number for request in requests for number in request.stop_signals],
        is_overdue=any(request.is_overdue for request in requests),
    )


def _validate(trainer: Trainer, examples: Sequence[Example], chain_length: int) -> Validation:
    validation = trainer.validate(examples, chain_length)
    log.info(
        "Step %d: validation loss %.3f, accepted length %.2f (replayed chain).",
        trainer.progress.step,
        math.nan if validation.loss is None else validation.loss,
        validation.accepted_length,
    )
    return validation


def _save(trainer: Trainer, writer: CheckpointWriter, validation: Validation | None, is_last: bool) -> None:
    """Gathers the resume state from all ranks, unless training has finished, and saves on rank 0."""
    state = None if is_last else trainer.state()
    manifest = replace(writer.manifest, validation=validation, **asdict(trainer.progress))
    trainer.process_group.on_main(lambda: writer.save(trainer.method, trainer.module, manifest, state))

"""Runs a schedule to its end: progress, validation, checkpoints, and stopping on a signal."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from tqdm import tqdm

from specalign.data.example import Example
from specalign.drafters.formats.manifest import Validation
from specalign.training.checkpoints import CheckpointWriter
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule
from specalign.training.tracking import Tracker
from specalign.utils.signals import stop_when_ready

log = logging.getLogger(__name__)


def fit(
    trainer: Trainer,
    rows: Sequence[Example],
    validation_rows: Sequence[Example],
    schedule: Schedule,
    chain_length: int,
    tracker: Tracker,
    writer: CheckpointWriter,
) -> None:
    process_group, interval, saved_at = trainer.process_group, 60 * trainer.settings.save_minutes, time.monotonic()
    bar = {"desc": writer.name, "unit": "step", "smoothing": 0, "mininterval": 1, "disable": not process_group.is_main}
    with stop_when_ready() as signals, tqdm(total=schedule.num_steps, initial=trainer.progress.step, **bar) as progress:
        for step, metrics in trainer.steps(rows, schedule):
            progress.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            progress.update()
            # A signal may reach one rank, or each at another moment, and all must stop after the same step.
            votes = process_group.gather((signals[:1], time.monotonic() - saved_at > interval))
            agreed = [number for received, _ in votes for number in received]
            validation = None
            if schedule.saves_at(step) or agreed or any(is_due for _, is_due in votes):
                with trainer.optimiser.whole_weights():
                    if schedule.saves_at(step):
                        validation = _validate(trainer, validation_rows, chain_length)
                    tracker.log({"train": metrics, "validation": asdict(validation) if validation else {}}, step)
                    _save(trainer, writer, validation, is_last=step == schedule.num_steps)
                saved_at = time.monotonic()
            else:
                tracker.log({"train": metrics}, step)
            if agreed:
                log.info("%s is saved at step %d.", writer.name, step)
                signals[:] = agreed
                break


def _validate(trainer: Trainer, rows: Sequence[Example], chain_length: int) -> Validation:
    validation = trainer.validate(rows, chain_length)
    log.info(
        "Step %d: validation loss %.3f, accepted length %.2f (replayed chain).",
        trainer.progress.step,
        math.nan if validation.loss is None else validation.loss,
        validation.accepted_length,
    )
    return validation


def _save(trainer: Trainer, writer: CheckpointWriter, validation: Validation | None, is_last: bool) -> None:
    state, details = (
        None if is_last else trainer.state(),
        replace(writer.manifest, validation=validation, **asdict(trainer.progress)),
    )
    trainer.process_group.on_main(lambda: writer.save(trainer.method, trainer.module, details, state))

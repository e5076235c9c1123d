"""Runs trainings to their end: shows progress, validates, saves checkpoints, and stops on a signal."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from tqdm import tqdm

from specalign.data.example import Example
from specalign.drafters.formats.manifest import CurvePoint, Validation
from specalign.training.checkpoints import CheckpointWriter
from specalign.training.loop import HiddenStatesLost, Trainer, TrainingDiverged
from specalign.training.schedule import Schedule
from specalign.training.tracking import Tracker
from specalign.utils.errors import UserError
from specalign.utils.signals import stop_when_ready

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """Holds all that the training of one drafter needs."""

    trainer: Trainer
    examples: Sequence[Example]
    validation_examples: Sequence[Example]
    schedule: Schedule
    chain_length: int  # of the chain that validation replays
    tracker: Tracker
    writer: CheckpointWriter
    resources: ExitStack  # closed when this training finishes, since others may go on
    measures_start: bool = False  # whether the drafter is validated and saved as step 0, before it is trained
    earlier_curve: Sequence[CurvePoint] = ()  # of the checkpoint that it resumes from


@dataclass(frozen=True)
class _SaveRequest:
    """Holds the reasons to save a checkpoint outside the schedule."""

    stop_signals: list[int]
    is_overdue: bool  # `train.save_minutes` have passed since the last checkpoint


def fit(trainings: Sequence[Training]) -> None:
    """Trains each drafter from its present step. On a signal, it saves them all and raises `Stopped` on every rank.

    It also saves them if the server of the hidden states fails between two steps, and the others if one diverges.

    The drafter that is furthest behind always goes next. A step's examples depend only on its number, so the drafters
    then read each batch one after another, and can share its hidden states.
    """
    with stop_when_ready() as signals:
        unfinished = [_RunningTraining(training) for training in trainings]

        while unfinished := [running for running in unfinished if not running.is_finished]:
            furthest_behind = min(unfinished, key=lambda running: running.step)
            failure: UserError | None = None
            try:
                stop_signals = furthest_behind.run_step(signals)
            except TrainingDiverged as error:
                failure = error
                stop_signals = []
                unfinished.remove(furthest_behind)
            except HiddenStatesLost as error:
                # A pre-emption ends the server too, and is then the cause to report.
                failure = error
                stop_signals = furthest_behind.merge_across_ranks(signals).stop_signals

            if failure or stop_signals:
                for running in unfinished:
                    running.save_before_stopping()
                if failure and not stop_signals:
                    raise failure
                signals[:] = stop_signals  # so that the ranks that received no signal stop too
                break


class _RunningTraining:
    """Advances one training a step at a time."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._trainer = training.trainer
        self._steps = self._trainer.steps(training.examples, training.schedule)
        self._last_save_time = time.monotonic()
        self._last_saved_step = self.step
        self._curve = list(training.earlier_curve)
        self._curve_steps = training.schedule.curve_steps(len(training.validation_examples))

        progress_bar = tqdm(
            total=training.schedule.num_steps,
            initial=self.step,
            desc=training.writer.name,
            unit="step",
            smoothing=0,
            mininterval=1,
            disable=not self._trainer.process_group.is_main,
        )
        self._progress_bar = training.resources.enter_context(progress_bar)

        if training.measures_start:
            with self._trainer.optimiser.gathered_weights():
                validation = self._validate()
                training.tracker.log({"validation": _tracked(validation)}, step=0)
                self._save(validation)

    @property
    def step(self) -> int:
        return self._trainer.progress.step

    @property
    def is_finished(self) -> bool:
        return self.step >= self._training.schedule.num_steps

    def run_step(self, signals: list[int]) -> list[int]:
        """Runs a step, and saves a checkpoint if one is due. Returns the stop signals that any rank has received."""
        step, metrics = next(self._steps)
        self._progress_bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        self._progress_bar.update()

        request = self.merge_across_ranks(signals)
        is_scheduled = self._training.schedule.saves_at(step)
        if step in self._curve_steps and not is_scheduled:
            self._add_curve_point()
        if not (is_scheduled or request.is_overdue):
            self._training.tracker.log({"train": metrics}, step)
            return request.stop_signals

        with self._trainer.optimiser.gathered_weights():
            validation = self._validate() if is_scheduled else None
            self._training.tracker.log(
                {"train": metrics, "validation": _tracked(validation) if validation else {}}, step
            )
            self._save(validation)
        if self.is_finished:
            self._training.resources.close()
        return request.stop_signals

    def merge_across_ranks(self, signals: list[int]) -> _SaveRequest:
        """Combines the reasons of all ranks, which must save and stop after the same step.

        A signal may reach only one rank, or each rank at a different moment.
        """
        is_overdue = time.monotonic() - self._last_save_time > 60 * self._trainer.settings.save_minutes
        requests = self._trainer.process_group.gather(_SaveRequest(signals[:1], is_overdue))
        return _SaveRequest(
            stop_signals=[number for request in requests for number in request.stop_signals],
            is_overdue=any(request.is_overdue for request in requests),
        )

    def save_before_stopping(self) -> None:
        if self.step > self._last_saved_step:
            with self._trainer.optimiser.gathered_weights():
                self._save(validation=None)
        if self.step:
            log.info("%s is saved at step %d.", self._training.writer.name, self.step)

    def _add_curve_point(self) -> None:
        training = self._training
        with self._trainer.optimiser.gathered_weights():
            validation = self._trainer.validate(training.validation_examples, training.chain_length, calibrate=False)
        self._curve.append(CurvePoint(self.step, validation.accepted_length))

    def _validate(self) -> Validation:
        validation = self._trainer.validate(self._training.validation_examples, self._training.chain_length)
        self._curve.append(CurvePoint(self.step, validation.accepted_length))
        log.info(
            "Step %d of %s: validation loss %.3f, accepted length %.2f (replayed chain).",
            self.step,
            self._training.writer.name,
            math.nan if validation.loss is None else validation.loss,
            validation.accepted_length,
        )
        return validation

    def _save(self, validation: Validation | None) -> None:
        """Gathers the resume state from all ranks, unless training has finished, and saves on rank 0."""
        trainer = self._trainer
        writer = self._training.writer
        state = None if self.is_finished else trainer.state()
        manifest = replace(writer.manifest, validation=validation, curve=list(self._curve), **asdict(trainer.progress))
        trainer.process_group.on_main(lambda: writer.save(trainer.method, trainer.module, manifest, state))

        self._last_save_time = time.monotonic()
        self._last_saved_step = self.step


def _tracked(validation: Validation) -> dict[str, Any]:
    return {key: value for key, value in asdict(validation).items() if key != "accepted_length_interval"}

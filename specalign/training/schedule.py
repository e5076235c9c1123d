"""Derives each optimiser step's examples, learning rate and checkpoint from the step's number alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from specalign.drafters.settings import MethodSettings
from specalign.training.settings import TrainSettings

_FINAL_RATE_FRACTION = 0.05  # of the peak learning rate

# The learning curve has a point at half of the steps, at a quarter, and so on.
_MAX_CURVE_HALVINGS = 4
_FIRST_CURVE_STEP = 8


@dataclass(frozen=True)
class Schedule:
    """Says what happens at each step. Steps count from 1."""

    settings: TrainSettings
    method: MethodSettings  # has the defaults for the epochs and the learning rate
    num_rows: int  # the number of training examples
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_rows / self.settings.rows_per_step)

    @property
    def num_steps(self) -> int:
        if self.settings.max_steps:
            return self.settings.max_steps
        epochs = self.settings.epochs or self.method.epochs
        return max(1, round(self.steps_per_epoch * epochs))

    @property
    def num_epochs(self) -> float:
        return self.num_steps / self.steps_per_epoch

    @property
    def save_every(self) -> int:
        return self.settings.save_every or math.ceil(self.num_steps / self.settings.num_checkpoints)

    @property
    def peak_learning_rate(self) -> float:
        return self.settings.learning_rate or self.method.learning_rate

    def rows(self, step: int) -> list[int]:
        """Returns the indices of the step's examples, for all ranks together. Each epoch is shuffled anew."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        order = _shuffled_indices(self.num_rows, self.seed, epoch)
        start = step_in_epoch * self.settings.rows_per_step
        return order[start : start + self.settings.rows_per_step].tolist()

    def learning_rate(self, step: int) -> float:
        """Returns the rate on a linear warm-up, followed by a cosine decay to a twentieth of the peak."""
        peak = self.peak_learning_rate
        num_warmup_steps = math.ceil(self.settings.warmup_fraction * self.num_steps)
        if step <= num_warmup_steps:
            return peak * step / num_warmup_steps

        progress = (step - num_warmup_steps - 1) / (self.num_steps - num_warmup_steps)
        decaying_fraction = (1 - _FINAL_RATE_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
        return peak * (_FINAL_RATE_FRACTION + decaying_fraction)

    def saves_at(self, step: int) -> bool:
        """Returns whether the step ends with a validation and a checkpoint."""
        return step % self.save_every == 0 or step == self.num_steps

    def curve_steps(self, num_validation_rows: int) -> list[int]:
        """Returns the steps that end with a validation for the learning curve, whether or not they are saved.

        A point is left out if its validation would cost much beside the training that comes before it.
        """
        first_step = max(_FIRST_CURVE_STEP, num_validation_rows / self.settings.rows_per_step)
        steps = [math.ceil(self.num_steps / 2**halvings) for halvings in range(_MAX_CURVE_HALVINGS, 0, -1)]
        return [step for step in steps if step >= first_step]


@lru_cache(maxsize=1)
def _shuffled_indices(num_examples: int, seed: int, epoch: int) -> NDArray:
    # NumPy keeps this generator's stream fixed between releases, so a run can resume after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(num_examples)

"""What happens at each optimiser step, as a function of its number alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from specalign.drafters.settings import MethodSettings
from specalign.training.settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1."""

    settings: TrainSettings
    method: MethodSettings
    num_rows: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_rows / self.settings.rows_per_step)

    @property
    def num_steps(self) -> int:
        epochs = self.settings.epochs or self.method.epochs
        return self.settings.max_steps or max(1, round(self.steps_per_epoch * epochs))

    @property
    def num_epochs(self) -> float:
        return self.num_steps / self.steps_per_epoch

    @property
    def save_every(self) -> int:
        return self.settings.save_every or math.ceil(self.num_steps / self.settings.num_checkpoints)

    def rows(self, step: int) -> list[int]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        size = self.settings.rows_per_step
        return _shuffled(self.num_rows, self.seed, epoch)[index * size :][:size].tolist()

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a twentieth."""
        peak = self.settings.learning_rate or self.method.learning_rate
        warmup = math.ceil(self.settings.warmup_fraction * self.num_steps)
        if step <= warmup:
            return peak * step / warmup
        progress = (step - warmup - 1) / (self.num_steps - warmup)
        return peak * (0.05 + 0.95 * (1 + math.cos(math.pi * progress)) / 2)

    def saves_at(self, step: int) -> bool:
        return step % self.save_every == 0 or step == self.num_steps


@lru_cache(maxsize=1)
def _shuffled(num_rows: int, seed: int, epoch: int) -> NDArray:
    # NumPy keeps this generator's stream fixed between releases, so a run can resume after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(num_rows)

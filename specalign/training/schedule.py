"""What happens at each optimiser step, as a function of its number alone."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache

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
    def rows_per_step(self) -> int:
        return self.settings.batch_size * self.settings.accumulation_steps

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.num_rows / self.rows_per_step)

    @property
    def num_steps(self) -> int:
        return self.settings.max_steps or self.steps_per_epoch * (self.settings.epochs or self.method.epochs)

    def rows(self, step: int) -> list[int]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return _shuffled(self.num_rows, self.seed, epoch)[index * self.rows_per_step :][: self.rows_per_step]

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a twentieth."""
        peak = self.settings.learning_rate or self.method.learning_rate
        warmup = math.ceil(self.settings.warmup_fraction * self.num_steps)
        if step <= warmup:
            return peak * step / warmup
        progress = (step - warmup - 1) / (self.num_steps - warmup)
        return peak * (0.05 + 0.95 * (1 + math.cos(math.pi * progress)) / 2)

    def saves_at(self, step: int) -> bool:
        every = self.settings.save_every or math.ceil(self.num_steps / self.settings.num_checkpoints)
        return step % every == 0 or step == self.num_steps


@lru_cache(maxsize=1)
def _shuffled(num_rows: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(num_rows), num_rows)

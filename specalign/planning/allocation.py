"""Decides how a budget's seconds are spent: on which method, on how many answers, and on how many epochs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specalign.drafters.common.scaling import LARGE_CORPUS, MEDIUM_CORPUS

MAX_EPOCHS = 8
# A repeated epoch is worth this much less than the one before: a factor of 1/e after this many. It is an assumption,
# in the form of Muennighoff et al. (2023), Scaling Data-Constrained Language Models.
_REPEAT_DECAY_EPOCHS = 3
# A method is clearly behind another whose estimated speedup is this many times its own. Two short trials of the same
# pair can differ by 15%.
_CLEAR_LEAD = 1.2
_NUM_CANDIDATE_SIZES = 200

# The longest answer, for a corpus of up to this many answer tokens. Short answers give a small corpus more prompts.
_ANSWER_LENGTHS = ((10_000, 64), (1_000_000, 128), (MEDIUM_CORPUS, 256), (LARGE_CORPUS, 1024), (math.inf, 2048))
# The examples of a step, likewise.
_ROWS_PER_STEP = ((MEDIUM_CORPUS / 5, 4), (MEDIUM_CORPUS, 8), (LARGE_CORPUS, 16), (math.inf, 32))


def answer_length_for(num_tokens: float) -> int:
    return next(length for limit, length in _ANSWER_LENGTHS if num_tokens < limit)


def training_settings_for(num_tokens: float, batch_size: int, num_ranks: int) -> dict[str, Any]:
    """Returns the keys of `train` that follow from the size of the corpus and the number of ranks."""
    rows_per_step = next(count for limit, count in _ROWS_PER_STEP if num_tokens < limit)
    passes_per_rank = math.ceil(rows_per_step / (batch_size * num_ranks))
    is_small = num_tokens < MEDIUM_CORPUS

    settings: dict[str, Any] = {
        "train.accumulation_steps": passes_per_rank * num_ranks,
        "train.num_checkpoints": 1 if is_small else 2,
    }
    if not is_small:
        settings |= {"train.loss_vocab_size": None, "train.loss_chunk_size": 1024, "train.max_length": 8192}
        settings |= {"train.muon_momentum": 0.95, "train.muon_block_size": None}
    if num_ranks > 1:
        settings["train.strategy"] = "zero2"
    return settings


def choose_method(speedups: Mapping[str, float]) -> str:
    """Returns the first method that is not clearly behind the best. They come in the order of preference."""
    best = max(speedups.values())
    return next(method for method, speedup in speedups.items() if _CLEAR_LEAD * speedup >= best)


@dataclass(frozen=True)
class SizeCosts:
    """Gives the seconds that are still to be spent, for a corpus of one size."""

    fixed: float  # further answers, the trainings whose length the user has set, evaluation and export
    epochs: Sequence[float]  # one epoch of each other training

    def affordable_epochs(self, seconds: float) -> list[float]:
        """Divides the time that is left equally among those trainings."""
        share = max(0.0, seconds - self.fixed) / max(1, len(self.epochs))
        return [min(MAX_EPOCHS, share / epoch) for epoch in self.epochs]


def best_num_rows(seconds: float, fewest: int, most: int, costs: Callable[[int], SizeCosts]) -> int:
    """Returns the size of the corpus from which training learns most in this time."""

    def worth(num_rows: int) -> float:
        size_costs = costs(num_rows)
        if size_costs.fixed > seconds:
            return 0.0
        epochs = size_costs.affordable_epochs(seconds)
        return fresh_rows(num_rows, epochs[0] if epochs else 1)

    sizes = np.unique(np.geomspace(fewest, max(fewest, most), _NUM_CANDIDATE_SIZES).round().astype(int))
    return max(sizes.tolist(), key=worth)


def fresh_rows(num_rows: int, epochs: float) -> float:
    """Returns how many rows, each seen once, would teach as much as these epochs."""
    if epochs <= 1:
        return num_rows * epochs
    return num_rows * (1 + _REPEAT_DECAY_EPOCHS * (1 - math.exp(-(epochs - 1) / _REPEAT_DECAY_EPOCHS)))

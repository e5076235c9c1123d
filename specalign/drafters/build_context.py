"""The inputs from which a method builds its module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.data.batches import Batch
from specalign.target.head import TargetHead
from specalign.target.source import ModelSource


@dataclass(frozen=True)
class BuildContext:
    """Gives `Method.build` the models, and the statistics of the training data that can initialise a drafter."""

    target: TargetHead
    draft: ModelSource | None  # the model of `draft.model`, if the method needs one
    ranking: Tensor  # [vocabulary]: every token id, the most frequent in the training answers first
    sample: Callable[[Sequence[int]], Batch]  # returns a few training examples, with hidden states at these layer ids
    start: Path | None = None  # the checkpoint or export of a warm start, checked by `Method.warm_start_settings`
    resumed_config: dict[str, Any] | None = None  # the config.json of the checkpoint that will be restored
    num_seen_tokens: int = 0  # how many of the first ids of `ranking` occur in the training answers
    num_answer_tokens: int = 0  # in the training examples

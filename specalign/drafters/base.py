"""What the training loop and a method pass to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.data.rows import Row
from specalign.kernels.vocabulary_loss import Projection, chunked_kl
from specalign.target.model import FINAL, LanguageModel
from specalign.target.source import ModelSource


class DrafterModule(nn.Module):
    """A drafter's weights while it trains. Those that need a gradient are fp32."""

    taps: tuple[int, ...] = ()
    max_length: int = 1 << 30

    def calibrate(self, ranks: Tensor) -> None:
        """Hears, before each checkpoint, the validation ranks [depths, labels] of `Outcome`."""


@dataclass(frozen=True)
class Setup:
    target: LanguageModel
    draft: ModelSource | None
    rows: Sequence[Row]  # the training rows
    sample: Callable[[Sequence[int]], Batch]  # a few of them, with the features at these taps


@dataclass(frozen=True)
class LossContext:
    target: LanguageModel
    chunk_size: int
    min_depth: int = 1  # ranks are wanted this deep, if the drafter reaches that far

    def kl_to_target(self, batch: Batch, states: Tensor, weights: Tensor, head: Projection) -> tuple[Tensor, Tensor]:
        final = batch.at_labels(batch.features[FINAL])

        def teacher(rows: slice) -> Tensor:
            # Autocast is for the student; the teacher keeps the target's own precision.
            with torch.autocast(final.device.type, enabled=False):
                return self.target.logits(final[rows], head.token_ids)

        return chunked_kl(states, weights, batch.labels, head, teacher, self.chunk_size)


@dataclass(frozen=True)
class Outcome:
    loss: Tensor  # summed over the labels; the loop divides, so accumulation equals a larger batch
    ranks: Tensor  # [depths, labels]: where the draft at each depth ranks the token that the target wrote, from 0
    terms: dict[str, Tensor] = field(default_factory=dict)  # further sums to log

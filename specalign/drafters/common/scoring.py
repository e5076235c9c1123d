"""Scores a drafter's states against the target's distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specalign.data.batches import Batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.kernels.loss import Loss
from specalign.kernels.vocabulary_loss import Projection, Scores, Teacher, chunked_loss
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID


def sampling_chances(ranking: Tensor, size: int) -> Tensor:
    """[vocabulary], adding up to `size`: certain for the tokens first in `ranking`, then falling as 1 / rank."""
    falling, scale = 1 / (ranking.argsort() + 1), 1.0
    # Whatever the clamp cuts off goes to the other tokens.
    for _ in range(40):
        scale *= size / float((scale * falling).clamp(max=1).sum())
    return (scale * falling).clamp(max=1)


def sample_vocabulary(chances: Tensor, rows: Sequence[Example], seed: int) -> Tensor:
    """[vocabulary]: the log of how many tokens each stands for in this step's loss; -inf if it is left out.

    The tokens of the step's own rows are always in. With these weights, sums over the sample estimate sums over the
    whole vocabulary, so rare tokens can be drafted without paying for their logits in every step.
    """
    chances = chances.index_fill(0, torch.tensor([token for row in rows for token in set(row.input_ids)]), 1)
    is_drawn = torch.rand(len(chances), generator=torch.Generator().manual_seed(seed)) < chances
    return torch.where(is_drawn, -chances.log(), -torch.inf)


@dataclass(frozen=True)
class LossContext:
    target: TargetHead
    source: HiddenStateSource
    loss: Loss
    chunk_size: int
    min_depth: int = 1  # ranks are wanted this deep, if the drafter reaches that far
    seed: int = 0  # differs from step to step; for `Batch.uniforms`
    progress: float = 0.0  # the share of the steps that are done, this one included; 0 in validation
    sample: Tensor | None = None  # from `sample_vocabulary`

    def score(
        self, batch: Batch, states: Tensor, weights: Tensor, head: Projection, needs_overlaps: bool = False
    ) -> Scores:
        """states [depths, labels, width] guess the batch's labels, with the weights [depths, labels]."""
        offsets, taught = torch.zeros(self.target.vocab_size, device=states.device), None
        if self.sample is not None and head.is_by_row:
            offsets = self.sample.to(states.device)
            taught = offsets.isfinite().nonzero()[:, 0]
            head = _narrowed(head, taught)
        # The target's mass outside the draft's vocabulary costs logits, and only the overlap depends on it.
        if not (needs_overlaps or self.loss.reads_overlap):
            taught = head.token_ids
        teacher = self._teacher(batch, taught, head.token_ids, _at(offsets, taught))
        offsets = _at(offsets, head.token_ids)
        return chunked_loss(self.loss, states, weights, batch.labels, head, teacher, offsets, self.chunk_size)

    def _teacher(self, batch: Batch, taught: Tensor | None, drafted: Tensor | None, offsets: Tensor) -> Teacher:
        """The target gives logits for the ids `taught`, which include those `drafted`. None is every id."""
        final, logits_of = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]), self.target.logits_for(taught)
        columns = None
        if drafted is not None and drafted is not taught:
            columns = drafted if taught is None else torch.searchsorted(taught, drafted)

        def teacher(rows: slice) -> tuple[Tensor, Tensor]:
            # Autocast is for the student; the teacher keeps the target's own precision.
            with torch.autocast(final.device.type, enabled=False):
                logits = logits_of(final[rows])
            if columns is None:
                return logits, offsets.new_ones(len(logits))
            return logits.index_select(1, columns), (logits + offsets).softmax(-1).index_select(1, columns).sum(-1)

        return teacher


def _at(values: Tensor, token_ids: Tensor | None) -> Tensor:
    return values if token_ids is None else values[token_ids]


def _narrowed(head: Projection, token_ids: Tensor) -> Projection:
    rows = token_ids if head.token_ids is None else torch.isin(head.token_ids, token_ids).nonzero()[:, 0]
    kept = rows if head.token_ids is None else head.token_ids[rows]
    return replace(head, tensors=[tensor.index_select(0, rows) for tensor in head.tensors], token_ids=kept)

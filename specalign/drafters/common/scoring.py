"""The input and the result of `Method.loss`, and the scoring of a drafter against the target's distribution."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from specalign.data.batches import Batch
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.kernels.loss import Loss
from specalign.kernels.vocabulary_loss import Projection, Scores, Teacher, chunked_loss
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID


@dataclass(frozen=True)
class LossOutput:
    """Holds what `Method.loss` returns to the training loop for one batch."""

    # Summed over the labels. The loop divides by their number, so gradient accumulation equals a larger batch.
    loss: Tensor
    # [depths, labels]: where the drafter's logits at each depth rank the token that the target wrote. 0 is the top.
    ranks: Tensor
    # Further sums over the labels, which are logged under these names.
    terms: dict[str, Tensor] = field(default_factory=dict)
    # [..., labels]: gathered over the validation examples, and passed to `DrafterModule.calibrate`.
    calibration_data: Tensor | None = None


@dataclass(frozen=True)
class LossContext:
    """Gives `Method.loss` the target, the state of the training step, and `score` to compute the configured loss."""

    target: TargetHead
    source: HiddenStateSource
    loss: Loss
    chunk_size: int  # the most tokens whose logits are in memory at a time
    min_depth: int = 1  # `LossOutput.ranks` should have at least this many depths, if the drafter reaches that far
    seed: int = 0  # for `Batch.uniforms`; it differs from step to step
    progress: float = 0.0  # the share of the steps that are done, this one included; 0 in validation
    sample: Tensor | None = None  # the step's sampled vocabulary, from `sample_vocabulary`; None for all of it

    def score(
        self,
        batch: Batch,
        states: Tensor,
        weights: Tensor,
        head: Projection,
        needs_overlaps: bool = False,
        num_candidates: int = 0,
        unreached_weight: float = 1.0,
    ) -> Scores:
        """Computes the loss between the drafter's distribution and the target's, at each of the batch's labels.

        `head` turns the drafter's `states` [depths, labels, width] into logits, and `weights` [depths, labels] scale
        the loss. Set `needs_overlaps` to read `Scores.overlaps`, the acceptance probabilities, under any loss. Set
        `num_candidates` to read `Scores.candidates`. `unreached_weight` scales the loss of a depth that a greedy draft
        would not reach.
        """
        # In this file, token ids of None mean the whole vocabulary.
        teacher_ids = None
        log_weights = torch.zeros(self.target.vocab_size, device=states.device)
        if self.sample is not None and head.is_by_row:
            log_weights = self.sample.to(states.device)
            teacher_ids = log_weights.isfinite().nonzero()[:, 0]
            head = _restrict_head(head, teacher_ids)

        # Only the overlap depends on the target's logits outside the draft vocabulary, so they are often skipped.
        if not (needs_overlaps or self.loss.reads_overlap):
            teacher_ids = head.token_ids

        teacher = self._make_teacher(
            batch, teacher_ids, draft_ids=head.token_ids, log_weights=_select(log_weights, teacher_ids)
        )
        return chunked_loss(
            self.loss,
            states,
            weights,
            batch.labels,
            projection=head,
            teacher=teacher,
            offsets=_select(log_weights, head.token_ids),
            chunk_size=self.chunk_size,
            num_candidates=num_candidates,
            unreached_weight=unreached_weight,
        )

    def _make_teacher(
        self, batch: Batch, teacher_ids: Tensor | None, draft_ids: Tensor | None, log_weights: Tensor
    ) -> Teacher:
        """Returns a function that gives the target's logits for `draft_ids`, and its probability mass on those ids.

        The mass is measured among `teacher_ids`, which include `draft_ids`, and have the importance `log_weights`.
        """
        final_states = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID])
        target_logits = self.target.logits_for(teacher_ids)

        # Where the draft vocabulary lies among the teacher's logits. None if it is all of them.
        if draft_ids is None or draft_ids is teacher_ids:
            draft_columns = None
        elif teacher_ids is None:
            draft_columns = draft_ids
        else:
            draft_columns = torch.searchsorted(teacher_ids, draft_ids)

        def teacher(chunk: slice) -> tuple[Tensor, Tensor]:
            # Autocast is for the drafter. The target's logits keep the target's precision.
            with torch.autocast(final_states.device.type, enabled=False):
                logits = target_logits(final_states[chunk])

            if draft_columns is None:
                return logits, log_weights.new_ones(len(logits))

            mass = (logits + log_weights).softmax(-1).index_select(1, draft_columns).sum(-1)
            return logits.index_select(1, draft_columns), mass

        return teacher


def _select(values: Tensor, token_ids: Tensor | None) -> Tensor:
    return values if token_ids is None else values[token_ids]


def _restrict_head(head: Projection, token_ids: Tensor) -> Projection:
    """Returns the head with only those of its rows whose tokens are among `token_ids`."""
    if head.token_ids is None:
        rows = token_ids
        kept_ids = token_ids
    else:
        rows = torch.isin(head.token_ids, token_ids).nonzero()[:, 0]
        kept_ids = head.token_ids[rows]

    tensors = [tensor.index_select(0, rows) for tensor in head.tensors]
    return replace(head, tensors=tensors, token_ids=kept_ids)

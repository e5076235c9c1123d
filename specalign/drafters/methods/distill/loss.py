"""Computes the distillation loss: the draft model learns the target's distribution at every token of an answer."""

from dataclasses import replace

import torch

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.on_policy import drafted_batch


def distillation_loss(module: LoraDraft, batch: Batch, context: LossContext) -> LossOutput:
    """Scores the draft model on the batch's answers, or in the on-policy steps on answers that it samples."""
    is_on_policy = context.progress > 1 - module.settings.on_policy_fraction
    if is_on_policy:
        batch = drafted_batch(module.draft, batch, context)
        # This step's sample of the vocabulary was drawn for the stored answers, so use the whole vocabulary.
        context = replace(context, sample=None)

    final_states = module(batch.input_ids, batch.positions)
    states = batch.at_labels(final_states)[None]  # [1, labels, hidden]: a single depth
    weights = torch.ones(states.shape[:2], device=states.device)
    scores = context.score(batch, states, weights, module.projection())

    # While a draft is still accepted, the draft model has read only true tokens. So its ranks hold at every depth.
    return LossOutput(loss=scores.loss, ranks=scores.ranks.expand(context.min_depth, -1))

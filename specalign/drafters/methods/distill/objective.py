"""The draft learns the target's distribution at every token of an answer."""

from dataclasses import replace

import torch

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.on_policy import drafted_batch
from specalign.drafters.module import LossOutput


def objective(module: LoraDraft, batch: Batch, context: LossContext) -> LossOutput:
    if context.progress > 1 - module.settings.on_policy_fraction:
        # The step's sample of the vocabulary was drawn for the stored answers.
        batch, context = drafted_batch(module.draft, batch, context), replace(context, sample=None)
    states = batch.at_labels(module(batch.input_ids, batch.positions))[None]
    weights = torch.ones(states.shape[:2], device=states.device)
    loss, ranks, _ = context.score(batch, states, weights, module.projection())
    # A language model that has been right so far has read the true tokens, whatever the depth.
    return LossOutput(loss, ranks.expand(context.min_depth, -1))

"""KL from the target's full distribution."""

import torch

from specalign.data.batches import Batch
from specalign.drafters.base import LossContext, Outcome
from specalign.drafters.distill.model import LoraDraft


def objective(module: LoraDraft, batch: Batch, context: LossContext) -> Outcome:
    states = batch.at_labels(module(batch.input_ids, batch.positions))[None]
    weights = torch.ones(states.shape[:2], device=states.device)
    loss, ranks = context.kl_to_target(batch, states, weights, module.projection())
    # A language model that has been right so far has read the true tokens, whatever the depth.
    return Outcome(loss, ranks.expand(context.min_depth, -1))

"""Each head learns the target's distribution at the position that it guesses."""

import torch

from specalign.data.batches import Batch
from specalign.drafters.base import LossContext, Outcome
from specalign.drafters.medusa.model import Medusa
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.model import FINAL


def objective(module: Medusa, batch: Batch, context: LossContext) -> Outcome:
    final, heads = batch.features[FINAL], module.projections()
    states = torch.stack([block(batch.at_labels(final, k + 1).float()) for k, block in enumerate(module.blocks)])
    weights = batch.depth_weights([module.decay**k for k in range(len(heads))])
    parameters = [parameter for name, parameter in module.named_parameters() if name.startswith("lm_head")]
    projection = Projection(lambda rows, k: heads[k](rows), parameters, module.token_map)
    return Outcome(*context.kl_to_target(batch, states, weights, projection))

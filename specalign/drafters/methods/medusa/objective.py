"""Each head learns the target's distribution at the position that it guesses."""

import torch
import torch.nn.functional as F

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.methods.medusa.model import Medusa
from specalign.drafters.module import LossOutput
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.hidden_states import FINAL_LAYER_ID


def objective(module: Medusa, batch: Batch, context: LossContext) -> LossOutput:
    final = batch.hidden_states[FINAL_LAYER_ID]
    states = torch.stack([block(batch.at_labels(final, k + 1).float()) for k, block in enumerate(module.blocks)])
    weights = batch.depth_weights([module.settings.decay**k for k in range(len(states))])
    heads = [head.weight for head in dict.fromkeys(module.projections())]
    projection = Projection(lambda rows, k, own: F.linear(rows, own[k % len(own)]), heads, module.token_map)
    loss, ranks, _ = context.score(batch, states, weights, projection)
    return LossOutput(loss, ranks, calibration_data=None if module.training else ranks[:, weights[0] > 0])

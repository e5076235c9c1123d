"""Computes Medusa's loss: each head learns the target's distribution at the position that it predicts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.medusa.model import Medusa
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.hidden_states import FINAL_LAYER_ID


def heads_loss(module: Medusa, batch: Batch, context: LossContext) -> LossOutput:
    """Scores every head on every label, with less weight on the later heads."""
    final_states = batch.hidden_states[FINAL_LAYER_ID]
    head_states = []
    for head_index, block in enumerate(module.blocks):
        # Head k predicts a label from the hidden state k + 1 positions before the one that the target used.
        earlier_states = batch.at_labels(final_states, back=head_index + 1)
        head_states.append(block(earlier_states.float()))
    states = torch.stack(head_states)  # [heads, labels, hidden]

    weights = batch.depth_weights([module.settings.decay**head_index for head_index in range(len(states))])
    projection = Projection(_apply_lm_head, module.lm_head_weights(), module.token_map)
    scores = context.score(batch, states, weights, projection)
    if module.training:
        return LossOutput(loss=scores.loss, ranks=scores.ranks)

    # An answer's first token comes from the prefill, so it does not count towards the heads' accuracies.
    is_drafted = weights[0] > 0
    return LossOutput(loss=scores.loss, ranks=scores.ranks, calibration_data=scores.ranks[:, is_drafted])


def _apply_lm_head(states: Tensor, head_index: int, lm_head_weights: Sequence[Tensor]) -> Tensor:
    is_shared = len(lm_head_weights) == 1
    weight = lm_head_weights[0] if is_shared else lm_head_weights[head_index]
    return F.linear(states, weight)

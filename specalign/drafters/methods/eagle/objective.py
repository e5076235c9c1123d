"""EAGLE-3's training-time test, and EAGLE-1's feature regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.methods.eagle.model import Eagle, Eagle3
from specalign.drafters.module import LossOutput
from specalign.target.hidden_states import FINAL_LAYER_ID


def unroll(module: Eagle, first: Tensor, anchors: Anchors, num_steps: int) -> list[Tensor]:
    """The output [anchors, width] of each step, from the first states [columns, width].

    An anchor's first step is the row before it, and sees the rows up to itself. Later steps see the same rows, and
    their own draft's earlier steps.
    """
    seen: list[KeysAndValues] = []

    def attend(queries: Tensor, entries: KeysAndValues) -> Tensor:
        seen.append(entries)
        none_yet = entries[0].new_zeros(len(queries), 0, *entries[0].shape[1:])
        keys, values = (torch.cat([none_yet, *(step[part][:, None] for step in seen[1:])], 1) for part in range(2))
        return anchors.attend(queries[:, None], seen[0], (keys, values))[:, 0]

    rows = anchors.columns - anchors.positions.clamp(max=1)
    outputs = [module(first, anchors.context_tokens.roll(-1), anchors.context_positions, attend, rows)]
    for step in range(1, num_steps):
        outputs.append(module(outputs[-1], anchors.tokens_after(step), anchors.positions + step - 1, attend))
    return outputs


def objective(module: Eagle, batch: Batch, context: LossContext) -> LossOutput:
    settings, is_eagle3, anchors = module.settings, isinstance(module, Eagle3), Anchors(batch)
    num_trained = settings.unroll_steps if is_eagle3 else 1
    num_steps = max(num_trained, context.min_depth)
    first = module.first_state(anchors.hidden_states(module.aux_layer_ids)).float()
    if module.training and not is_eagle3:
        first = first + settings.feature_noise * (2 * batch.uniforms(first.shape[-1], context.seed) - 1)
    states = anchors.by_label(unroll(module, first, anchors, num_steps))
    weights = batch.depth_weights([settings.decay**step * (step < num_trained) for step in range(num_steps)])
    scores = context.score(batch, module.head_input(states), weights, module.projection())
    if is_eagle3:
        return LossOutput(scores.loss, scores.ranks)
    errors = F.smooth_l1_loss(
        states[0].float(), batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]).float(), reduction="none"
    )
    regression = (errors.mean(-1) * weights[0]).sum()
    terms = {"tokens_loss": scores.loss, "regression": regression}
    return LossOutput(scores.loss + settings.regression_weight * regression, scores.ranks, terms)

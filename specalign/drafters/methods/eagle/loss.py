"""Computes EAGLE-3's training-time test loss, and EAGLE-1's feature regression loss.

Every answer token is the anchor of one simulated draft: the newest token, from which that draft starts. For the anchor
at position p, step k (from 0) runs at the drafter's position p + k - 1, reads the true token p + k, and predicts token
p + k + 1. Step 0 reads the target's hidden state at p - 1, and each later step reads the output of the step before.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.eagle.model import Eagle, Eagle3
from specalign.target.hidden_states import FINAL_LAYER_ID


def eagle3_loss(module: Eagle3, batch: Batch, context: LossContext) -> LossOutput:
    """Scores each step of the training-time test against the target's distribution."""
    settings = module.settings
    anchors = Anchors(batch)
    # Validation may measure acceptance deeper than training goes. Those further steps have no weight.
    num_steps = max(settings.unroll_steps, context.min_depth)

    initial_states = module.initial_states(anchors.hidden_states(module.aux_layer_ids)).float()
    outputs = _unroll(module, initial_states, anchors, num_steps)
    weights = batch.depth_weights(_step_weights(settings.decay, settings.unroll_steps, num_steps))

    scores = context.score(batch, module.lm_head_input(outputs), weights, module.projection())
    return LossOutput(loss=scores.loss, ranks=scores.ranks)


def eagle1_loss(module: Eagle, batch: Batch, context: LossContext) -> LossOutput:
    """Scores the first step's token distribution, and its distance from the target's next final hidden state."""
    settings = module.settings
    anchors = Anchors(batch)
    # Only the first step is trained. Validation runs more, to measure acceptance.
    num_steps = max(1, context.min_depth)

    initial_states = module.initial_states(anchors.hidden_states(module.aux_layer_ids)).float()
    if module.training:
        noise = 2 * batch.uniforms(initial_states.shape[-1], context.seed) - 1
        initial_states = initial_states + settings.feature_noise * noise

    outputs = _unroll(module, initial_states, anchors, num_steps)
    weights = batch.depth_weights(_step_weights(settings.decay, num_trained_steps=1, num_steps=num_steps))
    scores = context.score(batch, outputs, weights, module.projection())

    target_states = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]).float()
    errors = F.smooth_l1_loss(outputs[0].float(), target_states, reduction="none")
    regression_loss = (errors.mean(-1) * weights[0]).sum()

    return LossOutput(
        loss=scores.loss + settings.regression_weight * regression_loss,
        ranks=scores.ranks,
        terms={"tokens_loss": scores.loss, "regression": regression_loss},
    )


def _step_weights(decay: float, num_trained_steps: int, num_steps: int) -> list[float]:
    return [decay**step if step < num_trained_steps else 0.0 for step in range(num_steps)]


def _unroll(module: Eagle, initial_states: Tensor, anchors: Anchors, num_steps: int) -> Tensor:
    """Drafts `num_steps` deep from every anchor at once, given `initial_states` [tokens, hidden] for the whole batch.

    Returns the outputs [steps, labels, hidden], each at the index of the label that it predicts.
    """
    attend = _TrainingTimeTestAttention(anchors)

    # Step 0 computes keys and values for every token, and an output only for the one before each anchor. An anchor at
    # position 0 has no token before it. It uses its own index, and its draft has no weight.
    before_anchors = anchors.columns - anchors.positions.clamp(max=1)
    next_tokens = anchors.context_tokens.roll(-1)
    states = module(initial_states, next_tokens, anchors.context_positions, attend, outputs_at=before_anchors)

    outputs = [states]  # each [anchors, hidden]
    for step in range(1, num_steps):
        states = module(states, anchors.tokens_after(step), anchors.positions + step - 1, attend)
        outputs.append(states)
    return anchors.by_label(outputs)


class _TrainingTimeTestAttention:
    """Computes attention for one step after another, keeping their keys and values as a KV cache would.

    A draft's query sees step 0's keys at every position before its anchor, and its own draft's keys from later steps.
    """

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._steps: list[KeysAndValues] = []

    def __call__(self, queries: Tensor, keys_and_values: KeysAndValues) -> Tensor:
        self._steps.append(keys_and_values)
        context, *later_steps = self._steps

        # Each is [anchors, later steps, key heads, head size]. In step 0 there are no later steps.
        new_keys, _ = keys_and_values
        empty = new_keys.new_zeros(len(queries), 0, *new_keys.shape[1:])
        draft_keys = torch.cat([empty] + [keys[:, None] for keys, _ in later_steps], dim=1)
        draft_values = torch.cat([empty] + [values[:, None] for _, values in later_steps], dim=1)

        return self._anchors.attend(queries[:, None], context, (draft_keys, draft_values))[:, 0]

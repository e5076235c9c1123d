"""Computes EAGLE-3's training-time test loss, and EAGLE-1's feature regression loss.

`common/autoregressive.py` simulates the drafts.
"""

import torch.nn.functional as F

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.autoregressive import step_weights, training_time_test, unroll
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.eagle.model import Eagle, Eagle3
from specalign.target.hidden_states import FINAL_LAYER_ID


def eagle3_loss(module: Eagle3, batch: Batch, context: LossContext) -> LossOutput:
    """Scores each step of the training-time test against the target's distribution."""
    settings = module.settings
    outputs, weights = training_time_test(module, batch, settings.unroll_steps, settings.decay, context.min_depth)
    head_inputs = module.lm_head_input(outputs)

    scores = context.score(batch, head_inputs, weights, module.projection(), unreached_weight=module.unreached_weight)
    output = LossOutput(loss=scores.loss, ranks=scores.ranks)
    if module.training and module.state_regression:
        return module.state_regression.add_to(output, batch, head_inputs, weights)
    return output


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

    outputs = unroll(module, initial_states, anchors, num_steps)
    weights = batch.depth_weights(step_weights(settings.decay, num_trained_steps=1, num_steps=num_steps))
    scores = context.score(batch, outputs, weights, module.projection())

    target_states = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]).float()
    errors = F.smooth_l1_loss(outputs[0].float(), target_states, reduction="none")
    regression_loss = (errors.mean(-1) * weights[0]).sum()

    return LossOutput(
        loss=scores.loss + settings.regression_weight * regression_loss,
        ranks=scores.ranks,
        terms={"tokens_loss": scores.loss, "regression": regression_loss},
    )

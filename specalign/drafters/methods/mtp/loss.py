"""Computes an MTP head's loss, with the training-time test of `common/autoregressive.py`."""

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.autoregressive import step_weights, unroll
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.mtp.model import MtpHead


def head_loss(module: MtpHead, batch: Batch, context: LossContext) -> LossOutput:
    """Scores each step against the target's distribution."""
    settings = module.settings
    anchors = Anchors(batch)
    num_steps = max(settings.unroll_steps, context.min_depth)

    initial_states = module.initial_states(anchors.hidden_states(module.aux_layer_ids)).float()
    outputs = unroll(module, initial_states, anchors, num_steps)
    weights = batch.depth_weights(step_weights(settings.decay, settings.unroll_steps, num_steps))

    scores = context.score(batch, outputs, weights, module.projection())
    return LossOutput(loss=scores.loss, ranks=scores.ranks)

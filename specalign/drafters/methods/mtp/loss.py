"""Computes an MTP head's loss, with the training-time test of `common/autoregressive.py`."""

from specalign.data.batches import Batch
from specalign.drafters.common.autoregressive import training_time_test
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.mtp.model import MtpHead


def head_loss(module: MtpHead, batch: Batch, context: LossContext) -> LossOutput:
    """Scores each step against the target's distribution."""
    settings = module.settings
    outputs, weights = training_time_test(module, batch, settings.unroll_steps, settings.decay, context.min_depth)
    scores = context.score(batch, outputs, weights, module.projection())
    return LossOutput(loss=scores.loss, ranks=scores.ranks)

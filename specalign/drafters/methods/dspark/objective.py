"""Every answer token anchors a block. The Markov and confidence heads read the true token before each guess."""

import torch.nn.functional as F

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.methods.dspark import confidence
from specalign.drafters.methods.dspark.model import DSpark
from specalign.drafters.module import LossOutput


def objective(module: DSpark, batch: Batch, context: LossContext) -> LossOutput:
    settings, anchors = module.settings, Anchors(batch)
    hidden_states = list(anchors.hidden_states(module.aux_layer_ids).values())
    blocks = module(
        hidden_states,
        anchors.context_positions,
        anchors.tokens,
        anchors.positions,
        lambda _, *parts: anchors.attend(*parts),
    )
    states = anchors.by_label(list(blocks.unbind(1)))
    states = module.with_previous(states, anchors.tokens.expand(len(states), -1))
    weights = batch.depth_weights([settings.decay**depth for depth in range(len(states))])
    has_confidence = bool(module.confidence_head)
    loss, ranks, overlaps = context.score(batch, states, weights, module.projection(), needs_overlaps=has_confidence)
    if not has_confidence:
        return LossOutput(loss, ranks)
    logits = module.confidence_head.proj(states)[..., 0].float()
    doubt = F.binary_cross_entropy_with_logits(logits, overlaps.nan_to_num().clamp(max=1), weights, reduction="sum")
    calibration_data = confidence.calibration_data(logits.detach(), ranks == 0, overlaps, weights > 0)
    terms = {"tokens_loss": loss, "confidence_loss": doubt}
    return LossOutput(loss + settings.confidence_weight * doubt, ranks, terms, calibration_data)

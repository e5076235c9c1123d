"""Computes the block drafter's loss, with one block anchored at every answer token.

For the anchor at position p, depth k (from 0) predicts token p + k + 1. The Markov head, the confidence head and the
selector are teacher forced: they read the true token p + k.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.methods.dspark import confidence
from specalign.drafters.methods.dspark.model import DSpark
from specalign.kernels.vocabulary_loss import WORST_RANK


def block_loss(module: DSpark, batch: Batch, context: LossContext) -> LossOutput:
    """Scores every depth against the target's distribution, and adds the losses of the variant's other heads."""
    settings = module.settings
    anchors = Anchors(batch)
    head_inputs = _run_blocks(module, anchors)
    weights = batch.depth_weights([settings.decay**depth for depth in range(len(head_inputs))])
    if module.candidate_selector is not None:
        output = _loss_with_selector(module, batch, context, head_inputs, weights, anchors.tokens)
    else:
        output = _loss_with_confidence(module, batch, context, head_inputs, weights)

    if module.training and module.state_regression:
        states = head_inputs[..., : module.config["hidden_size"]]  # without the Markov embeddings
        return module.state_regression.add_to(output, batch, states, weights)
    return output


def _loss_with_confidence(
    module: DSpark, batch: Batch, context: LossContext, head_inputs: Tensor, weights: Tensor
) -> LossOutput:
    """Scores the logits, and any confidence head against the acceptance rate."""
    has_confidence_head = module.confidence_head is not None
    scores = context.score(
        batch,
        head_inputs,
        weights,
        module.projection(),
        needs_overlaps=has_confidence_head,
        unreached_weight=module.unreached_weight,
    )
    if not has_confidence_head:
        return LossOutput(loss=scores.loss, ranks=scores.ranks)

    # The overlap of the two distributions, sum(min(p, q)), is the acceptance probability under rejection sampling.
    acceptance_probabilities = scores.overlaps.nan_to_num().clamp(max=1)
    confidence_logits = module.confidence_logits(head_inputs).float()
    confidence_loss = F.binary_cross_entropy_with_logits(
        confidence_logits, acceptance_probabilities, weights, reduction="sum"
    )

    calibration_data = confidence.calibration_data(
        logits=confidence_logits.detach(),
        is_greedy_match=scores.ranks == 0,
        overlaps=scores.overlaps,
        is_drafted=weights > 0,
    )
    return LossOutput(
        loss=scores.loss + module.settings.confidence_weight * confidence_loss,
        ranks=scores.ranks,
        terms={"tokens_loss": scores.loss, "confidence_loss": confidence_loss},
        calibration_data=calibration_data,
    )


def _loss_with_selector(
    module: DSpark, batch: Batch, context: LossContext, states: Tensor, weights: Tensor, previous_tokens: Tensor
) -> LossOutput:
    """Scores the logits that choose the candidates, and then the selector's scores of those candidates.

    The second term is a cross-entropy with the target's probabilities, which are not renormalised. So a slot's weight
    is the probability that the target's token is among its candidates.
    """
    selector = module.candidate_selector
    assert selector is not None
    scores = context.score(
        batch,
        states,
        weights,
        module.projection(),
        num_candidates=selector.num_candidates,
        unreached_weight=module.unreached_weight,
    )
    candidates = scores.candidates
    assert candidates is not None

    rescored = candidates.logits + selector.logit_bias(states, previous_tokens, candidates.token_ids)
    cross_entropies = -(candidates.target_probabilities * rescored.log_softmax(-1)).sum(-1)
    selector_loss = (cross_entropies * weights).sum()

    is_label = candidates.token_ids == batch.labels[:, None]
    label_scores = torch.where(is_label, rescored, 0).sum(-1, keepdim=True)
    ranks = (~(rescored <= label_scores)).sum(-1)  # a NaN score ranks last
    return LossOutput(
        loss=scores.loss + module.settings.selector_weight * selector_loss,
        ranks=ranks.masked_fill(~is_label.any(-1), WORST_RANK),
        terms={"tokens_loss": scores.loss, "selector_loss": selector_loss},
    )


def _run_blocks(module: DSpark, anchors: Anchors) -> Tensor:
    """Returns the `head_inputs` [depths, labels, size] of all blocks, each at the index of the label it predicts."""

    def attend(layer_index: int, queries: Tensor, context_kv: KeysAndValues, block_kv: KeysAndValues) -> Tensor:
        return anchors.attend(queries, context_kv, block_kv)

    aux_hidden_states = list(anchors.hidden_states(module.aux_layer_ids).values())
    blocks = module(aux_hidden_states, anchors.context_positions, anchors.tokens, anchors.positions, attend)
    states = anchors.by_label(list(blocks.unbind(1)))

    # At every depth, the token before label i is anchor i.
    previous_tokens = anchors.tokens.expand(len(states), -1)
    return module.head_inputs(states, previous_tokens)

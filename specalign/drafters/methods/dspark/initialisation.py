"""Builds a block drafter with the weights that training starts from."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import fitted_init
from specalign.drafters.common.channels import channel_sizes
from specalign.drafters.common.layer_config import layer_config_like_target
from specalign.drafters.common.state_regression import StateRegression
from specalign.drafters.common.vocabulary import likeliest_tokens
from specalign.drafters.common.vocabulary_extension import extend_d2t_vocabulary
from specalign.drafters.formats.portable import read_warm_start
from specalign.drafters.methods.dspark.config import (
    as_dflash2,
    block_keys_from_settings,
    choose_dflash2_sizes,
    variant_of,
)
from specalign.drafters.methods.dspark.layers import DynamicConvolutions
from specalign.drafters.methods.dspark.model import DSpark
from specalign.drafters.methods.dspark.settings import Settings
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID

_EMBEDDING_CHUNK_SIZE = 4096  # tokens embedded at once, to avoid an fp32 copy of the whole embedding
_SELECTOR_RANDOM_SCALE = 0.3  # of the selector's random projection, before the fitted one is added


@torch.no_grad()
def initialise_drafter(settings: Settings, context: BuildContext) -> DSpark:
    """Returns a new or a warm-started drafter, on the target's device."""
    if context.start:
        module, sample = _warm_started_drafter(settings, context, context.start)
    else:
        module, sample = _new_drafter(settings, context)

    module.settings = settings
    module.state_regression = StateRegression.choose(
        settings.state_regression,
        context,
        sample,
        module.config["hidden_size"],
        head_scale=context.target.logit_transform.scale,
    )
    for submodule in module.modules():
        if isinstance(submodule, DynamicConvolutions):
            submodule.requires_grad_(settings.train_convolutions)
    if module.candidate_selector is not None:
        module.candidate_selector.requires_grad_(settings.selector_weight > 0)
    return module.to(context.target.device)


def _warm_started_drafter(settings: Settings, context: BuildContext, start: Path) -> tuple[DSpark, Batch]:
    weights = read_warm_start(start, context.target.source)
    config, tensors = extend_d2t_vocabulary(weights, context, zero_filled=("markov_head.markov_w2.weight",))
    becomes_dflash2 = settings.variant == "dflash2" and variant_of(config) == "dflash"
    if becomes_dflash2:
        config = as_dflash2(config, choose_dflash2_sizes(settings, context.target.config))

    module = DSpark(config, context.target)
    sample = context.sample(module.aux_layer_ids)
    module.input_scale = _measure_input_scale(module, sample)
    if becomes_dflash2:
        # Untrained, the added weights leave every greedy draft as it was.
        untrained = module.state_dict()
        tensors |= {name: untrained[name] for name in untrained if "_conv." in name or "candidate_selector." in name}
    module.continue_from(tensors, start)
    return module, sample


def _new_drafter(settings: Settings, context: BuildContext) -> tuple[DSpark, Batch]:
    """Returns an untrained drafter, and the sample that it was fitted to."""
    target = context.target
    draft_token_ids = likeliest_tokens(context.ranking, settings.vocab_size)  # None for the whole vocabulary

    config = layer_config_like_target("dspark", settings, context)
    config |= block_keys_from_settings(settings, target.config, _choose_mask_token(target, context.ranking))
    if draft_token_ids is not None:
        config["draft_vocab_size"] = len(draft_token_ids)

    module = DSpark(config, target)
    sample = context.sample(module.aux_layer_ids)
    module.input_scale = _measure_input_scale(module, sample)

    module.set_vocabulary(draft_token_ids)
    if module.lm_head is not None and draft_token_ids is not None:
        module.lm_head.weight.copy_(target.lm_head_weight[draft_token_ids.to(target.device)])

    if settings.init == "fitted":
        with target.device:
            _fit_initial_weights(module.to(target.device), sample, context.ranking)
    return module, sample


def _choose_mask_token(target: TargetHead, token_ranking: Tensor) -> int:
    """Returns the rarest token whose embedding has at least half the median norm.

    Llama 3's reserved tokens have zero embeddings, which would make all the mask slots alike.
    """
    num_tokens = len(target.source.tokenizer)  # the embedding may be padded beyond this
    embedding_norms = target.embedding_weight[:num_tokens].norm(dim=1).float().cpu()

    candidates = token_ranking[token_ranking < len(embedding_norms)]
    has_real_embedding = embedding_norms[candidates] >= embedding_norms.median() / 2
    return int(candidates[has_real_embedding][-1])


def _measure_input_scale(module: DSpark, sample: Batch) -> Tensor:
    """Returns the typical size of each input channel of `fc`, over the sample's answer tokens."""
    fc_inputs = (sample.at_labels(sample.hidden_states[layer_id]) for layer_id in module.aux_layer_ids)
    return torch.cat([channel_sizes(fc_input) for fc_input in fc_inputs])


def _fit_initial_weights(module: DSpark, sample: Batch, token_ranking: Tensor) -> None:
    """Sets the weights so that, untrained, each slot reads the target's hidden states just before the anchor."""
    tokens, hidden_states = fitted_init.tokens_and_hidden_states(sample)
    token_codes = fitted_init.TokenCodes(module.target, token_ranking, tokens)

    fitted_init.init_fc_passthrough(module.fc, len(module.aux_layer_ids))
    aux_hidden_states = [hidden_states[layer_id] for layer_id in module.aux_layer_ids]
    context_states = fitted_init.rms_normalise(module.fuse(aux_hidden_states))

    # The drafter's logits skip the target's logit scale, so the final norm takes it on.
    norm_weight = fitted_init.head_norm(context_states, hidden_states[FINAL_LAYER_ID])
    module.norm.weight.copy_(norm_weight * module.target.logit_transform.scale)

    # A slot holds an anchor or a mask token, so the fit gets as many of each.
    slot_tokens = F.pad(tokens, (0, len(tokens)), value=module.config["mask_token_id"])
    fitted_init.init_local_heads(module.layers[0].self_attn, context_states, token_codes.embed(slot_tokens))

    # Both bigram tables start with a bias of zero, and read the previous token's code.
    if module.markov_head is not None:
        _fill_with_codes(module.markov_head.markov_w1.weight, token_codes)
        module.markov_head.markov_w2.weight.zero_()
    if module.candidate_selector is not None:
        _fill_with_codes(module.candidate_selector.predecessor_codebook, token_codes)
        # With every rank component weighted about 1, the selector starts to learn as a Markov head does.
        head_inputs = context_states * module.norm.weight
        to_constant = fitted_init.least_squares(head_inputs, torch.ones(len(head_inputs), 1))
        module.candidate_selector.hidden_projection.weight.mul_(_SELECTOR_RANDOM_SCALE).add_(to_constant)


def _fill_with_codes(table: Tensor, token_codes: fitted_init.TokenCodes) -> None:
    """Writes each token's code into its row of `table` [vocabulary, rank]."""
    vocab_size, rank = table.shape
    embedding_to_code = token_codes.coder(rank)

    chunks = torch.arange(vocab_size).split(_EMBEDDING_CHUNK_SIZE)
    table.copy_(torch.cat([token_codes.embed(token_ids) @ embedding_to_code.T for token_ids in chunks]))

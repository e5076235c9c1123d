"""Builds an EAGLE drafter with the weights that training starts from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import fitted_init
from specalign.drafters.common.channels import channel_sizes
from specalign.drafters.common.state_regression import StateRegression
from specalign.drafters.common.vocabulary import head_rows, likeliest_tokens
from specalign.drafters.common.vocabulary_extension import extend_d2t_vocabulary
from specalign.drafters.formats.portable import read_warm_start
from specalign.drafters.methods.eagle.config import make_config
from specalign.drafters.methods.eagle.model import Eagle, Eagle3, module_from_config
from specalign.drafters.methods.eagle.settings import Settings
from specalign.target.hidden_states import FINAL_LAYER_ID

# The MLP's random weights are scaled down, so that they hide less of what is fitted.
_MLP_INPUT_SCALE = 0.6
_MLP_OUTPUT_SCALE = 0.5


@torch.no_grad()
def initialise_drafter(settings: Settings, context: BuildContext) -> Eagle:
    """Returns a new or a warm-started drafter, on the target's device."""
    if context.start:
        config, tensors = extend_d2t_vocabulary(read_warm_start(context.start, context.target.source), context)
        module = module_from_config(config, context.target)
        sample = context.sample(module.aux_layer_ids)
        module.input_scale = _measure_input_scale(module, sample)
        module.continue_from(tensors, context.start)
    else:
        module, sample = _new_drafter(settings, context)

    module.settings = settings
    if isinstance(module, Eagle3):
        module.lm_head.requires_grad_(settings.train_head)
        module.state_regression = StateRegression.choose(
            settings.state_regression, context, sample, module.config["hidden_size"], trains_head=settings.train_head
        )
    return module.to(context.target.device)


def _new_drafter(settings: Settings, context: BuildContext) -> tuple[Eagle, Batch]:
    """Returns an untrained drafter, and the sample that it was fitted to. EAGLE-1 always starts from random weights."""
    target = context.target
    draft_token_ids = likeliest_tokens(context.ranking, settings.vocab_size)  # None for the whole vocabulary
    draft_vocab_size = target.vocab_size if draft_token_ids is None else len(draft_token_ids)

    module = module_from_config(make_config(settings, context, draft_vocab_size), target)
    sample = context.sample(module.aux_layer_ids)
    module.input_scale = _measure_input_scale(module, sample)
    if not isinstance(module, Eagle3):
        return module, sample

    module.set_vocabulary(draft_token_ids)
    if settings.init == "fitted" or not settings.train_head:
        module.lm_head.weight.copy_(head_rows(target, draft_token_ids))
    if settings.init == "fitted":
        with target.device:
            _fit_initial_weights(module.to(target.device), sample, context.ranking)
    return module, sample


def _measure_input_scale(module: Eagle, sample: Batch) -> Tensor:
    """Returns the typical size of each input channel of `fc`, over the sample's answer tokens."""
    hidden_states = {layer_id: sample.at_labels(states).cpu() for layer_id, states in sample.hidden_states.items()}
    if isinstance(module, Eagle3):
        fc_inputs = module.fusion_inputs(hidden_states)
    else:
        embeddings = F.embedding(sample.input_ids, module.target.embedding_weight)
        fc_inputs = [sample.at_labels(embeddings).cpu(), hidden_states[FINAL_LAYER_ID]]
    return torch.cat([channel_sizes(fc_input) for fc_input in fc_inputs])


def _fit_initial_weights(module: Eagle3, sample: Batch, token_ranking: Tensor) -> None:
    """Sets the weights so that, untrained, the drafter passes on the target's states and copies from its context."""
    tokens, hidden_states = fitted_init.tokens_and_hidden_states(sample)

    fitted_init.init_fc_passthrough(module.fc, len(module.aux_layer_ids))
    fused_states = module.initial_states(hidden_states)
    module.norm.weight.copy_(fitted_init.head_norm(fused_states, hidden_states[FINAL_LAYER_ID]))

    mlp = module.midlayer.mlp
    mlp.gate_proj.weight.mul_(_MLP_INPUT_SCALE)
    mlp.up_proj.weight.mul_(_MLP_INPUT_SCALE)
    mlp.down_proj.weight.mul_(_MLP_OUTPUT_SCALE)

    # A position's input token reaches the output only through attention. So half of the heads attend to their own
    # position, and only the other half become induction heads.
    attention = module.midlayer.self_attn
    fitted_init.init_self_attention(attention)

    token_codes = fitted_init.TokenCodes(module.target, token_ranking, tokens)
    num_induction_heads = module.config["num_key_value_heads"] // 2
    if num_induction_heads > 0:
        induction_heads = slice(num_induction_heads)
        fitted_init.init_induction_heads(
            attention, induction_heads, token_codes, fused_states, tokens, module.norm.weight
        )

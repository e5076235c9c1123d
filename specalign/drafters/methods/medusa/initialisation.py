"""Builds Medusa heads with the weights that training starts from."""

import torch

from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.vocabulary import head_rows, likeliest_tokens
from specalign.drafters.common.vocabulary_extension import VocabularyExtension
from specalign.drafters.common.weight_loading import load_checked_weights
from specalign.drafters.formats.portable import read_warm_start
from specalign.drafters.methods.medusa.config import make_config
from specalign.drafters.methods.medusa.model import Medusa
from specalign.drafters.methods.medusa.settings import Settings

# At full scale, a new head would confidently predict the target's next token. That is the wrong position for it, and
# takes long to unlearn.
_LM_HEAD_SCALE = 0.4


@torch.no_grad()
def initialise_drafter(settings: Settings, context: BuildContext) -> Medusa:
    """Returns new or warm-started heads, on the target's device."""
    if context.start:
        config, tensors = read_warm_start(context.start, context.target.source)
        module = Medusa(config)
        load_checked_weights(module, tensors, context.start)
        module = _with_extended_vocabulary(module, context)
    else:
        module = _new_drafter(settings, context)

    module.settings = settings
    return module.to(context.target.device)


def _with_extended_vocabulary(module: Medusa, context: BuildContext) -> Medusa:
    if module.token_map is None:
        return module
    extension = VocabularyExtension.choose(module.token_map, context, size_key="truncated_vocab_size")
    if extension is None:
        return module

    tensors = module.state_dict() | {"token_map": extension.token_ids}
    for name in [name for name in tensors if name.startswith("lm_head")]:
        tensors[name] = extension.lm_head(tensors[name], context.target)

    extended = Medusa(module.config | {"truncated_vocab_size": len(extension.token_ids)})
    extended.load_state_dict(tensors)
    return extended


def _new_drafter(settings: Settings, context: BuildContext) -> Medusa:
    """Starts each head as the identity, followed by a scaled-down copy of the target's LM head."""
    draft_token_ids = likeliest_tokens(context.ranking, settings.vocab_size)  # None for the whole vocabulary
    initial_lm_head = _LM_HEAD_SCALE * head_rows(context.target, draft_token_ids)

    config = make_config(
        context.target,
        draft_vocab_size=len(initial_lm_head),
        num_heads=settings.num_heads,
        num_layers=settings.num_layers,
        shares_lm_head=not settings.own_projections,
    )
    module = Medusa(config)
    module.token_map = draft_token_ids

    for parameter in module.blocks.parameters():
        parameter.zero_()
    for weight in module.lm_head_weights():
        weight.copy_(initial_lm_head)
    return module

"""Self-speculation by early exit: the target's first layers and its LM head act as the draft model."""

import copy
import dataclasses

import torch
from torch import nn

from specalign.decoding.proposer import Proposer
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.target import probes
from specalign.target.cache import SlotCache
from specalign.target.numerics import probe_tokens
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step
from specalign.utils.errors import UserError, first_line


class FirstLayersProposer(DraftModelProposer):
    """Drafts with the target's first `count` layers, sharing the target's weights and its KV cache.

    The target's passes already fill the cache for those layers, so the drafter reads only the anchor token. The target
    then overwrites what drafting has added.
    """

    compression_unsupported_reason = "layers:N uses the weights of the target"
    greedy_calibration = Proposer.greedy_calibration  # its logits are not those of a trained model

    keeps_draft_entries = False

    def __init__(self, target: ModelRunner, count: int) -> None:
        # Reading the capture compiles the layers. That must happen before the copy below, or it would happen twice.
        _ = target.capture

        draft = copy.copy(target)
        draft.layers = target.layers[:count]
        draft.model = _replace_submodule(target.model, old=target.layers, new=draft.layers)
        if target.native_model is not None:
            draft.native_model = dataclasses.replace(target.native_model, layers=target.native_model.layers[:count])

        tokens = probe_tokens(target.vocab_size, target.device)[None]
        step = chain_step(Slots(target.tensor([0])), target.tensor([0]), tokens.shape[1])
        try:
            with torch.inference_mode():
                draft.forward_step(tokens, SlotCache(target.device, num_slots=1, capacity=tokens.shape[1]), step)
        except probes.MODEL_ERRORS as error:
            raise UserError(f"{target.source.name} does not run on its first layers: {first_line(error)}") from error

        super().__init__(draft)
        self.cache = None
        self.grows_trees = False  # the target's cache has no room for the nodes that are expanded and not verified
        self.cost_key = count


def _replace_submodule(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Returns a version of `module` with `new` in place of `old`. It copies only the ancestors of `old`, shallowly."""
    if module is old:
        return new
    if not any(descendant is old for descendant in module.modules()):
        return module

    copied = copy.copy(module)
    copied._modules = {name: _replace_submodule(child, old, new) for name, child in module.named_children()}
    return copied

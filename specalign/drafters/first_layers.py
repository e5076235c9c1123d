"""Self-speculation by early exit: the target's first layers and its LM head act as the draft model."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, Proposer
from specalign.decoding.sampling import Sampler
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.target import probes
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.numerics import probe_tokens
from specalign.target.packed_cache import PackedCacheView
from specalign.target.runner import ModelRunner
from specalign.utils.errors import UserError, first_line


class FirstLayersProposer(DraftModelProposer):
    """Drafts with the target's first `count` layers, sharing the target's weights and its KV cache.

    The target's forward passes already fill the cache for those layers, so the drafter needs no prefill.
    """

    def __init__(self, target: ModelRunner, count: int) -> None:
        # The target creates its cache on first use. That must happen before the copy below, so that both share it.
        self._cache = target.request_cache

        draft = copy.copy(target)
        draft.layers = target.layers[:count]
        draft.model = _replace_submodule(target.model, old=target.layers, new=draft.layers)

        try:
            with torch.inference_mode():
                draft(probe_tokens(target.vocab_size, target.device)[None], KVCache())
        except probes.MODEL_ERRORS as error:
            raise UserError(f"{target.source.name} does not run on its first layers: {first_line(error)}") from error

        super().__init__(draft)
        self.cost_key = count

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        drafts = super().propose_all(calls)

        # Remove what drafting added to the shared cache. The target reads the anchor and the draft tokens itself.
        for call in calls:
            assert isinstance(call.proposer, FirstLayersProposer)
            call.proposer._cache.rollback(len(call.token_ids) - 1)
        return drafts

    def rollback(self, num_accepted: int) -> None:
        """Does nothing, since the decoder rolls the shared cache back."""

    def fork(self, kv_cache: PackedCacheView) -> Proposer:
        fork = copy.copy(self)
        fork._cache = kv_cache
        return fork


def _replace_submodule(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Returns a version of `module` with `new` in place of `old`. It copies only the ancestors of `old`, shallowly."""
    if module is old:
        return new
    if not any(descendant is old for descendant in module.modules()):
        return module

    copied = copy.copy(module)
    copied._modules = {name: _replace_submodule(child, old, new) for name, child in module.named_children()}
    return copied

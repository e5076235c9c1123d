"""The target's first layers and its head draft, on the target's own weights and in its own KV cache."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from specalign.decoding.draft import Draft, DraftRequest, Proposer
from specalign.decoding.sampling import Sampler
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.target import probes
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.pool import PoolLine
from specalign.target.runner import ModelRunner
from specalign.utils.errors import UserError, first_line


class FirstLayersProposer(DraftModelProposer):
    """Those layers have already read the text for the target, so there is no prefill and nothing to catch up on."""

    def __init__(self, target: ModelRunner, count: int) -> None:
        self._line = target.request_cache  # made before the copy, which then shares it
        draft = copy.copy(target)
        draft.layers = target.layers[:count]
        draft.model = _with_child(target.model, target.layers, draft.layers)
        try:
            with torch.inference_mode():
                draft(probes.tokens(target)[None], KVCache())
        except probes.MODEL_ERRORS as error:
            raise UserError(f"{target.source.name} does not run on its first layers: {first_line(error)}") from error
        super().__init__(draft)
        self.cost_key = count

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler

    def propose_all(self, calls: Sequence[DraftRequest]) -> list[Draft]:
        drafts = super().propose_all(calls)
        for fork, sequence, *_ in calls:
            assert isinstance(fork, FirstLayersProposer)
            fork._line.keep(len(sequence) - 1)
        return drafts

    def rollback(self, num_accepted: int) -> None:
        """The decoder rolls the shared cache back."""

    def fork(self, line: PoolLine) -> Proposer:
        fork = copy.copy(self)
        fork._line = line
        return fork


def _with_child(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Copies only the modules above `old`, and none of their weights."""
    if module is old or not any(each is old for each in module.modules()):
        return new if module is old else module
    copied = copy.copy(module)
    copied._modules = {name: _with_child(child, old, new) for name, child in module.named_children()}
    return copied

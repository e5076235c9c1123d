"""Drafts a chain, or EAGLE-2's dynamic tree."""

import copy
import logging
from pathlib import Path

import torch
from torch import Tensor

from specalign.decoding.draft import ChainBuilder, Draft, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.layer_config import window
from specalign.drafters.common.layers import KeysAndValues, as_cached, attend_to_cache
from specalign.drafters.common.trees import grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.drafters.formats.portable import PortableWeights, load_for_drafting
from specalign.drafters.methods.eagle.config import require_target
from specalign.drafters.methods.eagle.model import Eagle, from_config
from specalign.drafters.methods.eagle.native import fuse
from specalign.kernels.graphs import Tensors
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.masks import chain_tree_mask, visible_slots
from specalign.target.pool import PoolLine
from specalign.target.runner import ALL_POSITIONS, LAST_POSITION, ModelRunner
from specalign.target.static_cache import Window, make_cache

log = logging.getLogger(__name__)


class EagleProposer(Proposer):
    drafts_trees = True

    def __init__(self, module: Eagle, target: ModelRunner) -> None:
        self.module, self.target, self.aux_layer_ids = module, target, module.aux_layer_ids
        self._token_ids, self._cache = module.token_ids, make_cache(target.capture)
        self._window, self._native, self.cost_key = window(module.config), None, module.config
        if target.layer_path.name == "native":
            if isinstance(native := fuse(module), str):
                log.info("EAGLE's layer: stock (%s).", native)
            else:
                self._native = native

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler, self._num_kept = sampler, len(prompt) - 1
        self._cache.clear()
        if len(prompt) > 1:
            self._step(self._cache, self.target.tensor(prompt[1:]), self.module.first_state(hidden_states), None)

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        # The rows built from guessed states give way to rows built from the target's real ones.
        self._cache.keep(self._num_kept)
        tokens, self._num_kept = self.target.tensor(sequence[self._num_kept + 1 :]), len(sequence) - 1
        state, logits = self._cache.step(self._step, tokens, self.module.first_state(hidden_states), None)
        if shape.is_tree:
            return self._tree(state, logits, tokens[-1:], shape, expansion_policy)
        chain = ChainBuilder(tokens[-1:], self._sampler, shape.depth, expansion_policy)
        while chain.add(to_target_vocabulary(logits, self._token_ids, self.target.vocab_size)):
            state, logits = self._cache.step(self._step, chain.tokens[-1], state, None)
        return chain.draft()

    def fork(self, line: PoolLine) -> Proposer:
        fork = copy.copy(self)
        fork._cache = KVCache()
        return fork

    def _step(self, cache: KVCache | Window, tokens: Tensor, states: Tensor, tree_mask: Tensor | None) -> Tensors:
        """The states and logits of a chain's last row, or of each row of a tree's level.

        ancestry [rows, nodes] covers the newest slots, these rows' own included.
        """
        seen = chain_tree_mask(tokens) if tree_mask is None else tree_mask
        start, width = cache.span(len(tokens))
        prefix = start + (len(tokens) - seen.shape[1])
        positions, visible = prefix + seen.sum(-1) - 1, visible_slots(seen, prefix, width)
        if self._window:
            visible = visible & (torch.arange(width, device=tokens.device) > positions[:, None] - self._window)

        wanted = LAST_POSITION if tree_mask is None else ALL_POSITIONS

        def attend(queries: Tensor, entries: KeysAndValues) -> Tensor:
            return attend_to_cache(queries, cache.update(*map(as_cached, entries), 0), visible[wanted])

        # The native layer finishes every row, and a prompt's need only their keys and values.
        if self._native and start and isinstance(cache, KVCache):
            states = self._native(states, tokens, positions, visible, cache.layer(0))[wanted]
        else:
            states = self.module(states, tokens, positions, attend, wanted)
        return states, self.module.logits(states)

    def _tree(
        self,
        states: Tensor,
        logits: Tensor,
        anchor: Tensor,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None,
    ) -> Draft:
        visible = anchor.new_ones((1, 0), dtype=torch.bool)

        def expand(tokens: Tensor, rows: Tensor) -> Tensor:
            nonlocal states, visible
            visible = torch.cat([visible[rows], torch.eye(len(rows), dtype=torch.bool, device=rows.device)], dim=1)
            states, logits = self._cache.step(self._step, tokens, states[rows], visible)
            return logits

        return grow_tree(anchor, logits, expand, self._token_ids, shape, expansion_policy)


def from_weights(weights: PortableWeights, folder: Path, target: ModelRunner) -> EagleProposer:
    config, tensors = weights
    require_target(folder, config, target.source, target.vocab_size, target.head.hidden_size)
    with torch.device("meta"):
        module = from_config(config, target.head)
    load_for_drafting(module, tensors, folder, target)
    return EagleProposer(module, target)

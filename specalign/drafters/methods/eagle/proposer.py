"""Drafts a chain, or EAGLE-2's dynamic tree, with an EAGLE module."""

import copy
import logging

import torch
from torch import Tensor

from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.layer_config import sliding_window_of
from specalign.drafters.common.layers import KeysAndValues, as_cached, attend_to_cache
from specalign.drafters.common.trees import grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.drafters.methods.eagle.model import Eagle
from specalign.drafters.methods.eagle.native import NativeLayer
from specalign.kernels.graphs import Tensors
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.masks import chain_tree_mask, visible_slots
from specalign.target.model_output import ALL_POSITIONS, LAST_POSITION
from specalign.target.packed_cache import PackedCacheView
from specalign.target.runner import ModelRunner
from specalign.target.static_cache import StaticCacheView, make_cache

log = logging.getLogger(__name__)


class EagleProposer(Proposer):
    """Runs the drafter once for each level of a draft, over a KV cache of its own.

    Cache slot t holds the drafter's keys and values for the input (target's hidden state t, token t + 1). The first
    `_num_committed_slots` slots are of that kind. The rest hold the last draft, whose states the drafter predicted.
    """

    drafts_trees = True

    def __init__(self, module: Eagle, target: ModelRunner) -> None:
        self.module = module
        self.target = target
        self.aux_layer_ids = module.aux_layer_ids
        self.cost_key = module.config

        self._draft_to_target_ids = module.token_ids
        self._sliding_window = sliding_window_of(module.config)
        self._cache = make_cache(target.capture)

        self._native: NativeLayer | None = None
        if target.layer_path.name == "native":
            if reason := NativeLayer.unsupported_reason(module):
                log.info("EAGLE's layer: stock (%s).", reason)
            else:
                self._native = NativeLayer(module)

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler
        self._num_committed_slots = len(prompt) - 1
        self._cache.clear()

        if len(prompt) > 1:
            next_tokens = self.target.tensor(prompt[1:])
            self._step(self._cache, next_tokens, self.module.initial_states(hidden_states), tree_mask=None)

    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        # Roll back the whole of the last draft. Its accepted tokens are read again, with the target's hidden states.
        self._cache.rollback(self._num_committed_slots)
        new_tokens = self.target.tensor(token_ids[self._num_committed_slots + 1 :])
        self._num_committed_slots = len(token_ids) - 1

        state, logits = self._cache.step(self._step, new_tokens, self.module.initial_states(hidden_states), None)
        anchor = new_tokens[-1:]
        if shape.is_tree:
            return self._draft_tree(anchor, state, logits, shape, expansion_policy)
        return self._draft_chain(anchor, state, logits, shape, expansion_policy)

    def fork(self, kv_cache: PackedCacheView) -> Proposer:
        forked = copy.copy(self)
        forked._cache = KVCache()
        return forked

    def _draft_chain(
        self, anchor: Tensor, state: Tensor, logits: Tensor, shape: DraftShape, expansion_policy: ExpansionPolicy | None
    ) -> Draft:
        """Drafts a chain from the anchor's output `state` [1, hidden] and `logits` [1, draft vocabulary]."""
        chain = ChainBuilder(anchor, self._sampler, shape.depth, expansion_policy)
        while True:
            wants_more = chain.add(to_target_vocabulary(logits, self._draft_to_target_ids, self.target.vocab_size))
            if not wants_more:
                return chain.draft()
            state, logits = self._cache.step(self._step, chain.tokens[-1], state, None)

    def _draft_tree(
        self, anchor: Tensor, state: Tensor, logits: Tensor, shape: DraftShape, expansion_policy: ExpansionPolicy | None
    ) -> Draft:
        """Drafts a tree from the anchor's output `state` [1, hidden] and `logits` [1, draft vocabulary]."""
        level_states = state  # [nodes of the newest level, hidden]
        tree_mask = anchor.new_ones((1, 0), dtype=torch.bool)  # [nodes of the newest level, all expanded nodes]

        def expand(tokens: Tensor, parents: Tensor) -> Tensor:
            """Runs the next level and returns its logits. `parents` index the level before."""
            nonlocal level_states, tree_mask
            sees_itself = torch.eye(len(parents), dtype=torch.bool, device=parents.device)
            tree_mask = torch.cat([tree_mask[parents], sees_itself], dim=1)
            level_states, level_logits = self._cache.step(self._step, tokens, level_states[parents], tree_mask)
            return level_logits

        return grow_tree(anchor, logits, expand, self._draft_to_target_ids, shape, expansion_policy)

    def _step(
        self, cache: KVCache | StaticCacheView, tokens: Tensor, states: Tensor, tree_mask: Tensor | None
    ) -> Tensors:
        """Runs the drafter on tokens [tokens] and states [tokens, hidden], and returns its output states and logits.

        With no `tree_mask` the tokens are consecutive, and only the last has an output. Otherwise they are one level
        of a tree, and each has an output. The columns of `tree_mask` are the tree's cached nodes, and then `tokens`.
        """
        if tree_mask is None:
            tree_mask = chain_tree_mask(tokens)
            outputs_at = LAST_POSITION
        else:
            outputs_at = ALL_POSITIONS

        # Every token sees the prefix, which is all the slots before those that the tree mask covers.
        first_slot, num_slots = cache.span(len(tokens))
        prefix_length = first_slot + (len(tokens) - tree_mask.shape[1])
        positions = prefix_length + tree_mask.sum(-1) - 1
        attention_mask = visible_slots(tree_mask, prefix_length, num_slots)
        if self._sliding_window:
            slots = torch.arange(num_slots, device=tokens.device)
            attention_mask = attention_mask & (slots > positions[:, None] - self._sliding_window)

        def attend(queries: Tensor, keys_and_values: KeysAndValues) -> Tensor:
            keys, values = keys_and_values
            cached = cache.update(as_cached(keys), as_cached(values), 0)
            return attend_to_cache(queries, cached, attention_mask[outputs_at])

        # The native layer computes every token's output. A prefill needs only keys and values, so it does not use it.
        if self._native is not None and first_slot and isinstance(cache, KVCache):
            states = self._native(states, tokens, positions, attention_mask, cache.layer(0))[outputs_at]
        else:
            states = self.module(states, tokens, positions, attend, outputs_at)
        return states, self.module.logits(states)

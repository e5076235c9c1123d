"""Drafts a chain or a tree from one pass of a block drafter."""

import copy

import torch
from torch import Tensor

from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.layers import KeysAndValues, as_cached, attend_to_cache
from specalign.drafters.common.trees import grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.drafters.methods.dspark.confidence import UNCALIBRATED
from specalign.drafters.methods.dspark.config import CALIBRATION
from specalign.drafters.methods.dspark.model import DSpark
from specalign.kernels.graphs import Tensors
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.packed_cache import PackedCacheView
from specalign.target.runner import ModelRunner
from specalign.target.static_cache import StaticCacheView, make_cache


class BlockProposer(Proposer):
    """Runs the block once a round, then picks tokens from left to right, adding the Markov head's bias to each.

    The whole block runs however few tokens are drafted, because its slots attend to each other. The drafter's KV cache
    holds `_context_length` entries made from the target's hidden states, followed by the last block's.
    """

    drafts_trees = True

    def __init__(self, module: DSpark, target: ModelRunner) -> None:
        self.module = module
        self.target = target
        self.aux_layer_ids = module.aux_layer_ids
        self.max_depth = module.num_speculative_tokens
        self.cost_key = module.config

        self._draft_to_target_ids = module.token_ids
        self._block_size = module.config["block_size"]
        self._cache = make_cache(target.capture)

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler = sampler
        self._calibration = self._load_calibration(sampler)
        self._context_length = len(prompt) - 1
        self._cache.clear()

        if len(prompt) > 1:
            aux_hidden_states = [hidden_states[layer_id] for layer_id in self.aux_layer_ids]
            self._step(self._cache, self._with_mask_tokens(prompt), *aux_hidden_states)

    def propose(
        self,
        token_ids: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        # Roll back the last block. Its accepted tokens join the context, through the target's hidden states.
        self._cache.rollback(self._context_length)
        tokens = self._with_mask_tokens(token_ids[self._context_length :])
        self._context_length = len(token_ids) - 1

        aux_hidden_states = [hidden_states[layer_id] for layer_id in self.aux_layer_ids]
        states, base_logits = self._cache.step(self._step, tokens, *aux_hidden_states)

        anchor = tokens[-self._block_size :][:1]
        if shape.is_tree:
            return self._draft_tree(anchor, base_logits, shape, expansion_policy)
        return self._draft_chain(anchor, states, base_logits, shape, expansion_policy)

    def fork(self, kv_cache: PackedCacheView) -> Proposer:
        forked = copy.copy(self)
        forked._cache = KVCache()
        return forked

    def _load_calibration(self, sampler: Sampler) -> Tensor:
        """Returns the confidence head's scale and offset [depths, 2] for this request's kind of sampling."""
        mode = "greedy" if sampler.sampling.is_greedy else "sampled"
        fitted = self.module.config.get(CALIBRATION, {}).get(mode)
        return torch.tensor(fitted or [UNCALIBRATED] * self.max_depth, device=self.target.device)

    def _with_mask_tokens(self, tokens: list[int]) -> Tensor:
        """Appends the block's mask tokens to `tokens`, whose last is the anchor."""
        mask_tokens = [self.module.config["mask_token_id"]] * (self._block_size - 1)
        return self.target.tensor(tokens + mask_tokens)

    def _step(self, cache: KVCache | StaticCacheView, tokens: Tensor, *aux_hidden_states: Tensor) -> Tensors:
        """Runs one block, and returns its states [depths, hidden] and base logits [depths, draft vocabulary].

        `tokens` has one for each new cache slot: the new context, then the block. Each of `aux_hidden_states` is
        [new context, hidden].
        """
        first_slot, num_slots = cache.span(len(tokens))
        positions = first_slot + torch.arange(len(tokens), device=tokens.device)

        # Every slot of the block sees the whole context and the whole block.
        is_filled = torch.arange(num_slots, device=tokens.device) <= positions[-1]
        attention_mask = is_filled.expand(self._block_size, -1)

        def attend(layer_index: int, queries: Tensor, context_kv: KeysAndValues, block_kv: KeysAndValues) -> Tensor:
            context_keys, context_values = context_kv
            block_keys, block_values = block_kv
            keys = as_cached(torch.cat([context_keys, block_keys[0]]))
            values = as_cached(torch.cat([context_values, block_values[0]]))
            return attend_to_cache(queries[0], cache.update(keys, values, layer_index), attention_mask)[None]

        anchor_index = len(tokens) - self._block_size
        blocks = self.module(
            list(aux_hidden_states),
            context_positions=positions[:anchor_index],
            anchor_tokens=tokens[anchor_index : anchor_index + 1],
            anchor_positions=positions[anchor_index : anchor_index + 1],
            attend=attend,
        )
        states = blocks[0]
        return states, self.module.base_logits(states)

    def _draft_chain(
        self,
        anchor: Tensor,
        states: Tensor,
        base_logits: Tensor,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None,
    ) -> Draft:
        chain = ChainBuilder(anchor, self._sampler, shape.depth, expansion_policy)
        base_logits_by_depth = base_logits.unbind()
        while chain.is_open:
            depth = len(chain.tokens) - 1
            previous_token = chain.tokens[-1]
            confidence = self._confidence(states, depth, previous_token)
            logits = self._logits_after(previous_token, base_logits_by_depth[depth])
            chain.add(to_target_vocabulary(logits, self._draft_to_target_ids, self.target.vocab_size), confidence)
        return chain.draft()

    def _draft_tree(
        self, anchor: Tensor, base_logits: Tensor, shape: DraftShape, expansion_policy: ExpansionPolicy | None
    ) -> Draft:
        base_logits_by_depth = iter(base_logits)
        anchor_logits = self._logits_after(anchor, next(base_logits_by_depth))

        def expand(tokens: Tensor, parents: Tensor) -> Tensor:
            # A level's nodes share one slot of the block, so their logits depend on their tokens and not their parents.
            return self._logits_after(tokens, next(base_logits_by_depth))

        return grow_tree(anchor, anchor_logits, expand, self._draft_to_target_ids, shape, expansion_policy)

    def _logits_after(self, previous_tokens: Tensor, slot_logits: Tensor) -> Tensor:
        """Returns one slot's logits [tokens, draft vocabulary] after each of `previous_tokens` [tokens]."""
        markov_head = self.module.markov_head
        if markov_head is None:
            return slot_logits.expand(len(previous_tokens), -1)
        return slot_logits + markov_head.logit_bias(previous_tokens)

    def _confidence(self, states: Tensor, depth: int, previous_token: Tensor) -> Tensor | None:
        """Returns the calibrated acceptance probability [1] at this depth, or None with no confidence head."""
        if self.module.confidence_head is None:
            return None

        scale, offset = self._calibration[depth]
        head_inputs = self.module.head_inputs(states[depth : depth + 1], previous_token)
        return (scale * self.module.confidence_logits(head_inputs) + offset).sigmoid()

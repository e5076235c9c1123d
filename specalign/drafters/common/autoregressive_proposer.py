"""Drafts chains, or EAGLE-2's dynamic trees, with an EAGLE module or an MTP head."""

from collections.abc import Callable

from torch import Tensor

from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, NewEntries, Proposer
from specalign.drafters.common.autoregressive import AutoregressiveDrafter
from specalign.drafters.common.cached_attention import CachedAttention
from specalign.drafters.common.layer_config import sliding_window_of
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.common.trees import LevelSteps, grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.target.cache import SlotCache
from specalign.target.model_output import ALL_POSITIONS, NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Step, chain_step

# Replaces the module in a step. It takes the states, their tokens, the step, the cache and any sliding window.
_NativeStep = Callable[[Tensor, Tensor, Step, SlotCache, int | None], Tensor]


class AutoregressiveProposer(Proposer):
    """Runs the drafter once for each level of a batch's drafts, over a KV cache of its own.

    Entry t of that cache holds the drafter's keys and values for the input (target's hidden state t, token t + 1). A
    draft's entries follow those, and are made from the states that the drafter predicts.
    """

    drafts_trees = True
    grows_trees = True

    def __init__(self, module: AutoregressiveDrafter, target: ModelRunner) -> None:
        self.module = module
        self.aux_layer_ids = module.aux_layer_ids
        self.cost_key = module.config

        self._vocab_size = target.vocab_size
        self._draft_to_target_ids = module.token_ids
        self._attention = CachedAttention(module.config, target.placement, sliding_window_of(module.config))
        self.cache = self._attention.cache
        self._native: _NativeStep | None = None

    def prefill(self, new: NewEntries) -> None:
        step = new.step()

        def only_store(no_queries: Tensor, keys_and_values: KeysAndValues) -> Tensor:
            keys, values = keys_and_values
            self._attention.write(0, step, keys, values)
            return no_queries

        states = self.module.initial_states(new.hidden_states).flatten(0, 1)
        self.module(states, new.tokens.flatten(), step.positions.flatten(), only_store, NO_POSITIONS)

    def propose(self, request: DraftRequest) -> Draft:
        new = request.new
        # Only each row's last entry, which has the anchor token, needs an output.
        last_entries = chain_step(new.slots, new.ends - 1, 1)
        states = self.module.initial_states(new.hidden_states)
        states = self._run(states, new.tokens, new.step(), outputs=(new.last_indices(), last_entries))

        if request.shape.is_tree:
            return self._draft_trees(request, states)
        return self._draft_chains(request, states)

    def _draft_chains(self, request: DraftRequest, states: Tensor) -> Draft:
        """Drafts from the anchors' output `states` [batch, 1, hidden]."""
        ends = request.new.ends
        chain = ChainBuilder(request)
        while True:
            logits = self.module.logits(states[:, 0])
            if not chain.add(to_target_vocabulary(logits, self._draft_to_target_ids, self._vocab_size)):
                return chain.draft()

            step = chain_step(request.new.slots, ends + (chain.num_drafted - 1), 1)
            states = self._run(states, chain.tokens[-1][:, None], step)

    def _draft_trees(self, request: DraftRequest, states: Tensor) -> Draft:
        """Drafts from the anchors' output `states` [batch, 1, hidden]."""
        steps = LevelSteps(request.new)
        level_states = states  # [batch, nodes of the newest level, hidden]

        def expand(tokens: Tensor, parents: Tensor) -> Tensor:
            nonlocal level_states
            parent_states = level_states.gather(1, parents[..., None].expand(-1, -1, states.shape[2]))
            level_states = self._run(parent_states, tokens, steps.next_level(parents))
            return self.module.logits(level_states)

        return grow_tree(request, self.module.logits(states), expand, self._draft_to_target_ids)

    def _run(self, states: Tensor, tokens: Tensor, step: Step, outputs: tuple[Tensor, Step] | None = None) -> Tensor:
        """Runs the drafter on states [batch, tokens, hidden] and their tokens, and returns [batch, outputs, hidden].

        If only some tokens need an output, `outputs` has their flat indices, and the step in which they attend.
        """
        outputs_at, query_step = outputs or (ALL_POSITIONS, step)
        states = states.flatten(0, 1)

        def attend(queries: Tensor, keys_and_values: KeysAndValues) -> Tensor:
            keys, values = keys_and_values
            return self._attention.attend(queries, self._attention.write(0, step, keys, values), query_step)

        if self._native is None:
            states = self.module(states, tokens.flatten(), step.positions.flatten(), attend, outputs_at)
        else:
            window = self._attention.options.window
            states = self._native(states, tokens.flatten(), step, self._attention.cache, window)[outputs_at]
        return states.unflatten(0, query_step.entries.shape)

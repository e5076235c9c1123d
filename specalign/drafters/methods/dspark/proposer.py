"""Drafts chains or trees from one pass of a block drafter."""

import torch
from torch import Tensor

from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest, NewEntries, Proposer
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.cached_attention import CachedAttention
from specalign.drafters.common.layers import KeysAndValues
from specalign.drafters.common.trees import grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.drafters.methods.dspark.confidence import UNCALIBRATED
from specalign.drafters.methods.dspark.config import CALIBRATION
from specalign.drafters.methods.dspark.model import DSpark
from specalign.target.runner import ModelRunner
from specalign.target.step import block_step


class BlockProposer(Proposer):
    """Runs the block once a round, then picks tokens from left to right, each scored given the one before it.

    The whole block runs however few tokens are drafted, because its positions attend to each other. The drafter's KV
    cache holds an entry made from each of the target's hidden states, followed by the last block's.
    """

    drafts_trees = True
    grows_trees = True

    def __init__(self, module: DSpark, target: ModelRunner) -> None:
        self.module = module
        self.aux_layer_ids = module.aux_layer_ids
        self.max_depth = module.num_speculative_tokens
        self.cost_key = module.config

        self._vocab_size = target.vocab_size
        self._draft_to_target_ids = module.token_ids
        self._block_size = module.config["block_size"]
        self._attention = CachedAttention(module.config, target.placement)
        self.cache = self._attention.cache

        # The confidence head's scale and offset [depths, 2], for each kind of sampling.
        fitted = module.config.get(CALIBRATION, {})
        self._calibrations = {
            mode: torch.tensor(fitted.get(mode) or [UNCALIBRATED] * self.max_depth, device=target.device)
            for mode in ("greedy", "sampled")
        }

    def max_draft_entries(self, shape: DraftShape) -> int:
        return self._block_size

    def prefill(self, new: NewEntries) -> None:
        step = new.step()
        context = self.module.context_states([new.hidden_states[layer_id] for layer_id in self.aux_layer_ids])
        rotation = self.module.rotary(step.positions)
        for layer_index, layer in enumerate(self.module.layers):
            keys, values = layer.self_attn.keys_and_values(context, rotation)
            self._attention.write(layer_index, step, keys, values)

    def propose(self, request: DraftRequest) -> Draft:
        states = self._run_block(request)
        base_logits = self.module.base_logits(states)
        if request.shape.is_tree:
            return self._draft_trees(request, states, base_logits)
        return self._draft_chains(request, states, base_logits)

    def _run_block(self, request: DraftRequest) -> Tensor:
        """Adds the new context to the cache, runs a block after it, and returns its states [batch, depths, hidden]."""
        new = request.new
        anchor_positions = new.ends
        context_step = new.step()
        step = block_step(new.slots, anchor_positions, self._block_size)

        def attend(layer_index: int, queries: Tensor, context_kv: KeysAndValues, block_kv: KeysAndValues) -> Tensor:
            context_keys, context_values = context_kv
            block_keys, block_values = block_kv
            # The block comes second, so that it overwrites the context's padding.
            self._attention.write(layer_index, context_step, context_keys, context_values)
            cached = self._attention.write(layer_index, step, block_keys, block_values)
            return self._attention.attend(queries, cached, step)

        return self.module(
            [new.hidden_states[layer_id].flatten(0, 1) for layer_id in self.aux_layer_ids],
            context_positions=context_step.positions.flatten(),
            anchor_tokens=request.anchors,
            anchor_positions=anchor_positions,
            attend=attend,
        )

    def _draft_chains(self, request: DraftRequest, states: Tensor, base_logits: Tensor) -> Draft:
        calibration = self._calibrations["greedy" if request.sampling.is_greedy else "sampled"]
        chain = ChainBuilder(request)
        while True:
            depth = chain.num_drafted
            previous_tokens = chain.tokens[-1]
            confidences = self._confidences(states[:, depth], previous_tokens, calibration[depth])
            logits = self.module.logits_after(previous_tokens, states[:, depth], base_logits[:, depth])
            if not chain.add(to_target_vocabulary(logits, self._draft_to_target_ids, self._vocab_size), confidences):
                return chain.draft()

    def _draft_trees(self, request: DraftRequest, states: Tensor, base_logits: Tensor) -> Draft:
        slots = zip(states.split(1, dim=1), base_logits.split(1, dim=1), strict=True)

        def expand(tokens: Tensor, parents: Tensor | None = None) -> Tensor:
            # A level's nodes share one position of the block, so their logits depend on their tokens alone.
            slot_states, slot_logits = next(slots)
            return self.module.logits_after(tokens, slot_states, slot_logits)

        return grow_tree(request, expand(request.anchors[:, None]), expand, self._draft_to_target_ids)

    def _confidences(self, states: Tensor, previous_tokens: Tensor, calibration: Tensor) -> Tensor | None:
        """Returns the calibrated acceptance probabilities [batch] at one depth, or None with no confidence head."""
        if self.module.confidence_head is None:
            return None

        scale, offset = calibration
        head_inputs = self.module.head_inputs(states, previous_tokens)
        return (scale * self.module.confidence_logits(head_inputs) + offset).sigmoid()

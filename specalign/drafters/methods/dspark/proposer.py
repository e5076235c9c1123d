"""One pass gives a block's logits. The Markov head then corrects them from left to right, in a chain or a tree."""

import copy
from pathlib import Path

import torch
from torch import Tensor

from specalign.decoding.draft import ChainBuilder, Draft, ExpansionPolicy, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.layers import KeysAndValues, as_cached, attend_to_cache
from specalign.drafters.common.trees import grow_tree
from specalign.drafters.common.vocabulary import to_target_vocabulary
from specalign.drafters.formats.portable import PortableWeights, load_for_drafting
from specalign.drafters.methods.dspark.config import CALIBRATION, require_target
from specalign.drafters.methods.dspark.model import DSpark
from specalign.kernels.graphs import Tensors
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.pool import PoolLine
from specalign.target.runner import ModelRunner
from specalign.target.static_cache import Window, make_cache


class BlockProposer(Proposer):
    """The whole block runs however little is drafted, because its slots see each other."""

    drafts_trees = True

    def __init__(self, module: DSpark, target: ModelRunner) -> None:
        self.module, self.target, self.aux_layer_ids, self.max_depth = (
            module,
            target,
            module.aux_layer_ids,
            module.num_drafts,
        )
        self._token_ids, self._size = module.token_ids, module.config["block_size"]
        self._cache, self.cost_key = make_cache(target.capture), module.config

    def start(self, prompt: list[int], hidden_states: HiddenStates, sampler: Sampler) -> None:
        self._sampler, self._num_kept = sampler, len(prompt) - 1
        lines = self.module.config.get(CALIBRATION, {}).get("greedy" if sampler.sampling.is_greedy else "sampled")
        self._calibration = torch.tensor(lines or [[1.0, 0.0]] * self.max_depth, device=self.target.device)
        self._cache.clear()
        if len(prompt) > 1:
            self._step(self._cache, self._slots(prompt), *(hidden_states[layer_id] for layer_id in self.aux_layer_ids))

    def propose(
        self,
        sequence: list[int],
        hidden_states: HiddenStates,
        shape: DraftShape,
        expansion_policy: ExpansionPolicy | None = None,
    ) -> Draft:
        # The last block gives way to the target's features for the tokens that were kept.
        self._cache.keep(self._num_kept)
        tokens, self._num_kept = self._slots(sequence[self._num_kept :]), len(sequence) - 1
        states, logits = self._cache.step(
            self._step, tokens, *(hidden_states[layer_id] for layer_id in self.aux_layer_ids)
        )
        anchor, slots = tokens[-self._size :][:1], iter(logits)

        def follow(previous: Tensor, _: object = None) -> Tensor:
            markov, base = self.module.markov_head, next(slots)
            return base + markov.markov_w2(markov.markov_w1(previous)) if markov else base.expand(len(previous), -1)

        if shape.is_tree:
            return grow_tree(anchor, follow(anchor), follow, self._token_ids, shape, expansion_policy)
        chain = ChainBuilder(anchor, self._sampler, shape.depth, expansion_policy)
        while chain.is_open:
            previous, confidence = chain.tokens[-1], self._confidence(states, len(chain.tokens) - 1, chain.tokens[-1])
            chain.add(to_target_vocabulary(follow(previous), self._token_ids, self.target.vocab_size), confidence)
        return chain.draft()

    def fork(self, line: PoolLine) -> Proposer:
        fork = copy.copy(self)
        fork._cache = KVCache()
        return fork

    def _slots(self, through_anchor: list[int]) -> Tensor:
        """A token for each new slot of the cache: the context's, the anchor's and the masks'."""
        return self.target.tensor(through_anchor + [self.module.config["mask_token_id"]] * (self._size - 1))

    def _step(self, cache: KVCache | Window, tokens: Tensor, *hidden_states: Tensor) -> Tensors:
        """The block's states and base logits, each [drafts, any]."""
        start, width = cache.span(len(tokens))
        positions, at = start + torch.arange(len(tokens), device=tokens.device), len(tokens) - self._size
        visible = (torch.arange(width, device=tokens.device) <= positions[-1]).expand(self._size, -1)

        def attend(layer: int, queries: Tensor, context: KeysAndValues, own: KeysAndValues) -> Tensor:
            keys, values = (as_cached(torch.cat([old, new[0]])) for old, new in zip(context, own, strict=True))
            return attend_to_cache(queries[0], cache.update(keys, values, layer), visible)[None]

        states = self.module(list(hidden_states), positions[:at], tokens[at : at + 1], positions[at : at + 1], attend)[
            0
        ]
        return states, self.module.base_logits(states)

    def _confidence(self, states: Tensor, slot: int, previous: Tensor) -> Tensor | None:
        if not self.module.confidence_head:
            return None
        scale, offset = self._calibration[slot]
        logit = self.module.confidence_head.proj(self.module.with_previous(states[slot : slot + 1], previous))[:, 0]
        return (scale * logit + offset).sigmoid()


def from_weights(weights: PortableWeights, folder: Path, target: ModelRunner) -> BlockProposer:
    config, tensors = weights
    require_target(folder, config, target.source, target.vocab_size, target.head.hidden_size)
    with torch.device("meta"):
        module = DSpark(config, target.head)
    load_for_drafting(module, tensors, folder, target)
    return BlockProposer(module, target)

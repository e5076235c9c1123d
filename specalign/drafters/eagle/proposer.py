"""Drafts a chain, or EAGLE-2's dynamic tree."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import MAX_BRANCHING, DraftShape
from specalign.drafters.eagle.config import require_target, window
from specalign.drafters.eagle.model import Eagle, from_config
from specalign.drafters.portable import Weights, load_for_drafting, read_portable
from specalign.kernels.graphs import Tensors
from specalign.target.cache import KVCache
from specalign.target.masks import chain_ancestry, visible_slots
from specalign.target.model import Features, LanguageModel
from specalign.target.static_cache import Window, make_cache


class EagleProposer(Proposer):
    drafts_trees = True

    def __init__(self, module: Eagle, target: LanguageModel) -> None:
        self.module, self.target, self.taps = module, target, module.taps
        self._token_ids, self._cache = module.token_ids, make_cache(target.capture)
        self._window = window(module.config)

    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        self._sampler, self._num_kept = sampler, len(prompt) - 1
        self._cache.clear()
        if len(prompt) > 1:
            self._step(self._cache, self.target.tensor(prompt[1:]), self.module.first_state(features), None)

    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        # The rows built from guessed states give way to rows built from the target's real ones.
        self._cache.keep(self._num_kept)
        tokens, self._num_kept = self.target.tensor(sequence[self._num_kept + 1 :]), len(sequence) - 1
        state, logits = self._cache.step(self._step, tokens, self.module.first_state(features), None)
        if shape.is_tree:
            return self._tree(state, logits, tokens[-1:], shape)
        steps = [self._sampler.draft_token(self._full_logits(logits))]
        for _ in range(shape.depth - 1):
            state, logits = self._cache.step(self._step, steps[-1][0], state, None)
            steps.append(self._sampler.draft_token(self._full_logits(logits)))
        return Draft.from_steps(tokens[-1:], steps)

    def _step(self, cache: KVCache | Window, tokens: Tensor, states: Tensor, ancestry: Tensor | None) -> Tensors:
        """The states and logits of a chain's last row, or of each row of a tree's level.

        ancestry [rows, nodes] covers the newest slots, these rows' own included.
        """
        seen = chain_ancestry(tokens) if ancestry is None else ancestry
        start, width = cache.span(len(tokens))
        prefix = start + (len(tokens) - seen.shape[1])
        positions, visible = prefix + seen.sum(-1) - 1, visible_slots(seen, prefix, width)
        if self._window:
            visible = visible & (torch.arange(width, device=tokens.device) > positions[:, None] - self._window)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = cache.update(keys, values, 0)
            return F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)

        states = self.module(states[None], tokens[None], positions, attend)[0]
        states = states[-1:] if ancestry is None else states
        return states, self.module.logits(states)

    def _full_logits(self, logits: Tensor) -> Tensor:
        if self._token_ids is None:
            return logits
        return logits.new_full((1, self.target.vocab_size), -torch.inf).index_copy_(1, self._token_ids, logits)

    def _tree(self, states: Tensor, logits: Tensor, anchor: Tensor, shape: DraftShape) -> Draft:
        """Expands the likeliest nodes of each level, then keeps the likeliest of all.

        Children are chosen, not sampled, so the tree is verified by sample-and-match and may be pruned freely.
        """
        tokens, parents, scores = anchor, anchor.new_full((1,), -1), torch.zeros(1, device=anchor.device)
        frontier = anchor.new_zeros(1)
        visible = anchor.new_ones((1, 0), dtype=torch.bool)
        for level in range(shape.depth):
            log_q = logits.float().nan_to_num().log_softmax(-1)
            width = min(MAX_BRANCHING, shape.num_nodes, log_q.shape[-1])
            best = log_q.topk(width)
            children = best.indices.flatten() if self._token_ids is None else self._token_ids[best.indices.flatten()]
            child_scores = (scores[frontier, None] + best.values).flatten()
            expanded = child_scores.topk(width).indices
            parents = torch.cat([parents, frontier[:, None].expand(-1, width).flatten()])
            frontier = len(tokens) + expanded
            tokens, scores = torch.cat([tokens, children]), torch.cat([scores, child_scores])
            if level + 1 < shape.depth:
                rows = expanded // width
                visible = torch.cat([visible[rows], torch.eye(width, dtype=torch.bool, device=anchor.device)], dim=1)
                states, logits = self._cache.step(self._step, children[expanded], states[rows], visible)
        # No child outscores its parent, and a stable sort breaks ties in the parent's favour: the result is connected.
        kept = scores.argsort(descending=True, stable=True)[: shape.num_nodes + 1].sort().values
        renumbered = torch.searchsorted(kept, parents[kept]).masked_fill(kept == 0, -1)
        return Draft.tree(tokens[kept], renumbered, shape.depth)


def load(folder: Path, target: LanguageModel) -> EagleProposer:
    return from_weights(read_portable(folder), folder, target)


def from_weights(weights: Weights, folder: Path, target: LanguageModel) -> EagleProposer:
    config, tensors = weights
    require_target(folder, config, target.source, target.vocab_size, target.hidden_size)
    with torch.device("meta"):
        module = from_config(config, target)
    load_for_drafting(module, tensors, folder, target)
    return EagleProposer(module, target)

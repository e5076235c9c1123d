"""Drafts a chain, or EAGLE-2's dynamic tree."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.decoding.draft import Draft, Proposer
from specalign.decoding.sampling import Sampler
from specalign.decoding.shapes import DraftShape
from specalign.drafters.eagle.model import Eagle, from_config
from specalign.drafters.portable import load_for_drafting, read_portable, require_target_shape
from specalign.target.cache import KVCache
from specalign.target.model import Features, LanguageModel

_MAX_BRANCHING = 10


class EagleProposer(Proposer):
    drafts_trees = True

    def __init__(self, module: Eagle, target: LanguageModel) -> None:
        self.module, self.target, self.taps = module, target, module.taps
        self._token_ids = module.token_ids

    def start(self, prompt: list[int], features: Features, sampler: Sampler) -> None:
        self._cache, self._sampler, self._num_kept = KVCache(), sampler, 0
        if len(prompt) > 1:
            self._catch_up(prompt, features)

    def propose(self, sequence: list[int], features: Features, shape: DraftShape) -> Draft:
        state, anchor = self._catch_up(sequence, features), self.target.tensor(sequence[-1:])
        return self._tree(state, anchor, shape) if shape.is_tree else self._chain(state, anchor, shape.depth)

    def _catch_up(self, sequence: list[int], features: Features) -> Tensor:
        """Replaces the rows built from guessed states with rows built from the target's real ones."""
        self._cache.keep(self._num_kept)
        tokens = self.target.tensor(sequence[self._num_kept + 1 :])
        self._num_kept += len(tokens)
        slots = torch.arange(self._num_kept, device=tokens.device)
        positions = slots[-len(tokens) :]
        return self._step(self.module.first_state(features), tokens, positions, slots <= positions[:, None])[-1:]

    def _step(self, states: Tensor, tokens: Tensor, positions: Tensor, visible: Tensor | None = None) -> Tensor:
        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = self._cache.update(keys, values, 0)
            return F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)

        return self.module(states[None], tokens[None], positions, attend)[0]

    def _chain(self, state: Tensor, anchor: Tensor, depth: int) -> Draft:
        steps = [self._sampler.draft_token(self._full_logits(state))]
        for _ in range(depth - 1):
            state = self._step(state, steps[-1][0], anchor.new_full((1,), self._cache.length))
            steps.append(self._sampler.draft_token(self._full_logits(state)))
        return Draft.from_steps(anchor, steps)

    def _full_logits(self, state: Tensor) -> Tensor:
        logits = self.module.logits(state)
        if self._token_ids is None:
            return logits
        return logits.new_full((1, self.target.vocab_size), -torch.inf).index_copy_(1, self._token_ids, logits)

    def _tree(self, states: Tensor, anchor: Tensor, shape: DraftShape) -> Draft:
        """Expands the likeliest nodes of each level, then keeps the likeliest of all.

        Children are chosen, not sampled, so the tree is verified by sample-and-match and may be pruned freely.
        """
        tokens, parents, scores = anchor, anchor.new_full((1,), -1), torch.zeros(1, device=anchor.device)
        frontier = anchor.new_zeros(1)
        visible = anchor.new_ones((1, self._num_kept), dtype=torch.bool)
        for level in range(shape.depth):
            log_q = self.module.logits(states).float().nan_to_num().log_softmax(-1)
            width = min(_MAX_BRANCHING, shape.num_nodes, log_q.shape[-1])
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
                positions = anchor.new_full((width,), self._num_kept + level)
                states = self._step(states[rows], children[expanded], positions, visible)
        # No child outscores its parent, and a stable sort breaks ties in the parent's favour: the result is connected.
        kept = scores.argsort(descending=True, stable=True)[: shape.num_nodes + 1].sort().values
        renumbered = torch.searchsorted(kept, parents[kept]).masked_fill(kept == 0, -1)
        return Draft.tree(tokens[kept], renumbered, shape.depth)


def load(folder: Path, target: LanguageModel) -> EagleProposer:
    config, tensors = read_portable(folder)
    actual = {
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.config.num_hidden_layers,
    }
    require_target_shape(folder, {key: config[key] for key in actual}, actual)
    with torch.device("meta"):
        module = from_config(config, target)
    load_for_drafting(module, tensors, folder, target)
    return EagleProposer(module, target)

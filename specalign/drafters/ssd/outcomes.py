"""Speculative speculative decoding: while the target verifies a chain, drafts the next one for its likely outcomes.

An outcome is the number of tokens accepted and the token that the target adds. Whether a draft was prepared or made
on demand, it is drawn from the same distribution with random numbers of its own, so the cache cannot affect exactness.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler
from specalign.target.cache import KVCache
from specalign.target.masks import additive_mask, visible_slots
from specalign.target.pool import prefill
from specalign.target.runner import LAST_POSITION, NO_POSITIONS, ModelRunner


class Prepared(NamedTuple):
    tokens: list[int]
    logits: Tensor | None  # [tokens, vocabulary]: what they were drawn from


def fan_out(total: int, depth: int, acceptance: float) -> list[int]:
    """The guesses for each number of accepted tokens, from 0 to `depth`: by the square root of its chance.

    That gives the fewest misses if their share falls as one over the number of guesses.
    """
    chances = acceptance ** np.arange(depth + 1) * np.append(np.full(depth, 1 - acceptance), 1)
    edges = np.sqrt(chances).cumsum()
    return np.diff(np.round(total * edges / edges[-1]), prepend=0).astype(int).tolist()


class OutcomeCache:
    def __init__(self, draft: ModelRunner, depth: int, num_outcomes: int, damping: float) -> None:
        """`damping` scales the likeliest tokens of a sampled draft, so that a correction is more often one of them."""
        self._draft, self._depth, self._num_outcomes, self._damping = draft, depth, num_outcomes, damping
        self._cache = KVCache()

    def start(self, prompt: list[int], sampler: Sampler) -> None:
        self._sampler, self._text = sampler, list(prompt)
        self._prepared: dict[tuple[int, ...], Prepared] = {}  # by the tokens that the round emits
        self._sent: list[int] = []
        self._num_accepted, self._num_judged = 3.5, 5.0  # a prior
        if len(prompt) < self._draft.context_length:
            prefill(self._draft, prompt, self._cache, (), NO_POSITIONS)

    def answer(self, emitted: list[int], depth: int) -> tuple[Prepared, bool]:
        """The draft that follows these new tokens, and whether it was ready."""
        self._num_accepted += len(emitted) - 1
        self._num_judged += min(len(emitted), len(self._sent))
        self._text += emitted
        self._cache.keep(min(self._cache.length, len(self._text) - 1))
        ready = self._prepared.get(tuple(emitted))
        tokens, logits = ready or self._on_demand(depth)
        self._sent, self._prepared = tokens[:depth], {}
        return Prepared(self._sent, None if logits is None else logits[:depth]), ready is not None

    def prepare(self) -> None:
        draft, sent, prefix = self._draft, self._sent, len(self._text) - 1
        if not sent or prefix + len(sent) + self._depth >= draft.context_length:
            return
        self._cache.keep(prefix)
        logits = draft(draft.tensor(self._text[-1:] + sent)[None], self._cache).logits[0]
        # A token that was rejected is never its own correction.
        logits[range(len(sent)), sent] = -torch.inf
        counts = self._fan_out(len(sent))
        best = logits.topk(min(max(counts), logits.shape[1] - 1)).indices.tolist()
        outcomes = [(*sent[:place], guess) for place, count in enumerate(counts) for guess in best[place][:count]]
        self._prepared = dict(zip(outcomes, self._branch(outcomes, prefix), strict=True))
        self._cache.keep(prefix + 1 + len(sent))

    def _branch(self, outcomes: list[tuple[int, ...]], prefix: int) -> list[Prepared]:
        """Extends all outcomes together. Each sees the text, the anchor, the tokens that it accepts, and its own."""
        draft, cache = self._draft, self._cache
        tokens, lengths = draft.tensor([each[-1] for each in outcomes]), draft.tensor([*map(len, outcomes)])
        places = torch.arange(cache.length, device=draft.device)
        seen, own = places[prefix:] < prefix + lengths[:, None], torch.eye(len(outcomes), device=draft.device).bool()
        steps = []
        for level in range(self._depth):
            seen, positions = torch.cat([seen, own], dim=1), prefix + lengths + level
            places = torch.cat([places, positions])
            visible = visible_slots(seen, prefix, len(places))
            mask = additive_mask(draft.config, visible, positions, places, draft.placement.dtype)
            steps.append(self._draw(draft(tokens[None], cache, positions=positions[None], mask=mask).logits[0], level))
            tokens = steps[-1][0]
        return _by_row(steps)

    def _on_demand(self, depth: int) -> Prepared:
        draft, steps = self._draft, []
        unread = draft.tensor(self._text[self._cache.length :])
        for level in range(min(depth, draft.context_length - len(self._text))):
            steps.append(self._draw(draft(unread[None], self._cache, logits_at=LAST_POSITION).logits[0], level))
            unread = steps[-1][0]
        return _by_row(steps)[0] if steps else Prepared([], None)

    def _draw(self, logits: Tensor, level: int) -> tuple[Tensor, Tensor | None]:
        sampling = self._sampler.sampling
        if self._damping < 1 and not sampling.is_greedy:
            best = logits.topk(min(self._fan_out(self._depth)[level] + 1, logits.shape[1]))
            logits = logits.scatter(1, best.indices, best.values + sampling.temperature * math.log(self._damping))
        return self._sampler.draft_token(logits)

    def _fan_out(self, depth: int) -> list[int]:
        return fan_out(self._num_outcomes, depth, self._num_accepted / self._num_judged)


def _by_row(steps: list[tuple[Tensor, Tensor | None]]) -> list[Prepared]:
    chains = torch.stack([tokens for tokens, _ in steps], dim=1).tolist()
    sampled = [logits for _, logits in steps if logits is not None]
    by_row = torch.stack(sampled, dim=1) if sampled else [None] * len(chains)
    return [Prepared(*each) for each in zip(chains, by_row, strict=True)]

"""The SSD algorithm: while the target verifies a chain, draft the next chain for each likely outcome.

An outcome is what one verification emits: the accepted draft tokens, and then the token that the target adds (its
recovered token, or the bonus token). A prepared draft and one made on demand are sampled from the same
distribution, each with fresh random numbers, so a hit or a miss cannot change the distribution of the output.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specalign.decoding.sampling import SamplingParams
from specalign.decoding.scheduler import prefill_chunk_size
from specalign.target.model_output import ALL_POSITIONS, NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step, tree_step

# Each request's estimate of the acceptance probability starts as if this many draft tokens had been accepted...
_PRIOR_NUM_ACCEPTED = 3.5
# ...out of this many verified.
_PRIOR_NUM_VERIFIED = 5.0

Outcome = tuple[int, ...]  # the tokens that one verification emits


@dataclass(frozen=True)
class DraftChain:
    """Holds the draft tokens that follow one outcome."""

    tokens: list[int]
    logits: Tensor | None  # [tokens, vocabulary]: what they were sampled from; None for a greedy draft
    is_hit: bool = False  # set by `next_draft`, if the chain had been prepared in advance


@dataclass(frozen=True)
class _DraftStep:
    """Holds one draft token for each of several chains."""

    tokens: Tensor  # [chains]
    logits: Tensor | None  # [chains, vocabulary]; None for a greedy draft


def fan_out(total: int, depth: int, acceptance: float) -> list[int]:
    """Divides `total` outcomes among the possible numbers of accepted tokens, from 0 to `depth`.

    `acceptance` is the acceptance probability of one draft token. Each number gets outcomes in proportion to the
    square root of its probability. That minimises the misses, if the miss rate falls as 1 / the outcomes prepared.
    """
    accepts_at_least = acceptance ** np.arange(depth + 1)
    stops_there = np.append(np.full(depth, 1 - acceptance), 1)
    probabilities = accepts_at_least * stops_there

    # Rounding the running sum makes the counts add up to `total` exactly.
    running_sum = np.sqrt(probabilities).cumsum()
    boundaries = np.round(total * running_sum / running_sum[-1])
    return np.diff(boundaries, prepend=0).astype(int).tolist()


class OutcomeCache:
    """Drafts chains of `depth` tokens for one sequence, and keeps one ready for each of `num_outcomes` outcomes.

    `damping` scales down the probability of a sampled draft's likeliest tokens. That leaves more of the residual
    distribution on them, so the recovered token is more often one that has a prepared draft.
    """

    def __init__(self, draft: ModelRunner, depth: int, num_outcomes: int, damping: float) -> None:
        self._draft = draft
        self._depth = depth
        self._num_outcomes = num_outcomes
        self._damping = damping
        self._num_cached = 0  # valid entries in the draft model's cache

    def start(self, prompt: list[int], sampling: SamplingParams, seed: int) -> None:
        """Begins a new sequence, and prefills its prompt."""
        self._sampling = sampling
        self._generator = torch.Generator(self._draft.device).manual_seed(seed)
        self._sequence = list(prompt)
        self._prepared: dict[Outcome, DraftChain] = {}
        self._last_draft: list[int] = []
        self._num_accepted = _PRIOR_NUM_ACCEPTED
        self._num_verified = _PRIOR_NUM_VERIFIED

        self._num_cached = 0
        self._draft.cache.prepare(num_slots=1, capacity=len(prompt))
        self._draft.cache.clear(self._draft.tensor([0]), start=0)
        if len(prompt) < self._draft.context_length:
            for chunk in self._draft.tensor(prompt).split(prefill_chunk_size(self._draft.device.type)):
                self._append(chunk, NO_POSITIONS)

    def next_draft(self, emitted: list[int], depth: int) -> DraftChain:
        """Appends the tokens that the target emitted, and returns at most `depth` draft tokens to follow them."""
        self._num_accepted += len(emitted) - 1
        self._num_verified += min(len(emitted), len(self._last_draft))

        self._sequence += emitted
        self._num_cached = min(self._num_cached, len(self._sequence) - 1)

        prepared = self._prepared.get(tuple(emitted))
        chain = self._draft_on_demand(depth) if prepared is None else prepared
        self._prepared = {}

        self._last_draft = chain.tokens[:depth]
        logits = None if chain.logits is None else chain.logits[:depth]
        return DraftChain(self._last_draft, logits, is_hit=prepared is not None)

    def prepare(self) -> None:
        """Drafts a chain for each likely outcome of verifying the last draft."""
        num_drafted = len(self._last_draft)
        anchor_position = len(self._sequence) - 1
        if num_drafted == 0 or anchor_position + num_drafted + self._depth >= self._draft.context_length:
            return

        self._num_cached = anchor_position
        outcomes = self._likely_outcomes()
        chains = self._draft_after(outcomes, anchor_position)
        self._prepared = dict(zip(outcomes, chains, strict=True))

    def _likely_outcomes(self) -> list[Outcome]:
        """Runs the draft model over the anchor and the last draft, to guess the token that the target will add."""
        drafted = self._last_draft
        tokens = self._draft.tensor(self._sequence[-1:] + drafted)
        logits = self._append(tokens, ALL_POSITIONS)

        # A recovered token is never the token that was rejected.
        logits[range(len(drafted)), drafted] = -torch.inf

        counts = self._fan_out(len(drafted))
        guesses = logits.topk(min(max(counts), logits.shape[1] - 1)).indices.tolist()

        outcomes = []
        for num_accepted, count in enumerate(counts):
            for guess in guesses[num_accepted][:count]:
                outcomes.append((*drafted[:num_accepted], guess))
        return outcomes

    def _draft_after(self, outcomes: list[Outcome], anchor_position: int) -> list[DraftChain]:
        """Drafts a chain after every outcome, with one forward pass for each depth.

        A chain attends to the sequence up to the anchor, the draft tokens that its outcome accepts, and itself.
        """
        draft = self._draft
        tokens = draft.tensor([outcome[-1] for outcome in outcomes])
        lengths = draft.tensor([len(outcome) for outcome in outcomes])

        # The tree mask is [outcomes, entries from the anchor on]. Each pass adds one entry for each outcome. Those are
        # not counted as cached, so the next pass overwrites them.
        tree_mask = torch.arange(self._num_cached - anchor_position, device=draft.device) < lengths[:, None]
        same_chain = torch.eye(len(outcomes), device=draft.device).bool()

        steps = []
        for level in range(self._depth):
            tree_mask = torch.cat([tree_mask, same_chain], dim=1)
            slots = self._slots(anchor_position + tree_mask.shape[1])
            level_step = tree_step(slots, draft.tensor([anchor_position]), tree_mask[None])
            logits = draft.forward_step(tokens[None], draft.cache, level_step).logits[0]
            step = self._sample(logits, level)
            steps.append(step)
            tokens = step.tokens
        return _split_into_chains(steps)

    def _draft_on_demand(self, depth: int) -> DraftChain:
        """Drafts one chain token by token, after a miss."""
        draft = self._draft
        depth = min(depth, draft.context_length - len(self._sequence))
        tokens = draft.tensor(self._sequence[self._num_cached :])

        steps = []
        for level in range(depth):
            logits = self._append(tokens, logits_at=draft.tensor([len(tokens) - 1]))
            step = self._sample(logits, level)
            steps.append(step)
            tokens = step.tokens

        if not steps:
            return DraftChain(tokens=[], logits=None)
        return _split_into_chains(steps)[0]

    def _sample(self, logits: Tensor, level: int) -> _DraftStep:
        """Picks each chain's token at this level, from logits [chains, vocabulary] after damping."""
        sampling = self._sampling
        if self._damping < 1 and not sampling.is_greedy:
            # These are the tokens that `_likely_outcomes` will guess, and one more since it skips the drafted token.
            num_damped = min(self._fan_out(self._depth)[level] + 1, logits.shape[1])
            likeliest = logits.topk(num_damped)
            damped = likeliest.values + sampling.temperature * math.log(self._damping)
            logits = logits.scatter(1, likeliest.indices, damped)

        uniforms = None
        if not sampling.is_greedy:
            uniforms = torch.rand(len(logits), generator=self._generator, device=logits.device)
        tokens, sampled_from = sampling.draft_tokens(logits, uniforms)
        return _DraftStep(tokens, sampled_from)

    def _append(self, tokens: Tensor, logits_at: slice | Tensor) -> Tensor:
        """Adds a chain of tokens to the cache, and returns its logits [tokens in `logits_at`, vocabulary]."""
        draft = self._draft
        slots = self._slots(self._num_cached + len(tokens))
        step = chain_step(slots, draft.tensor([self._num_cached]), len(tokens))
        self._num_cached += len(tokens)
        return draft.forward_step(tokens[None], draft.cache, step, logits_at=logits_at).logits[0]

    def _slots(self, num_entries: int) -> Slots:
        """Makes room for this many entries, and returns the cache's only slot."""
        cache = self._draft.cache
        if num_entries > cache.capacity:
            cache.grow(2 * num_entries)
        return Slots(self._draft.tensor([0]), width=num_entries, first=0)

    def _fan_out(self, depth: int) -> list[int]:
        return fan_out(self._num_outcomes, depth, acceptance=self._num_accepted / self._num_verified)


def _split_into_chains(steps: list[_DraftStep]) -> list[DraftChain]:
    """Regroups the results of successive forward passes by chain."""
    tokens_by_chain = torch.stack([step.tokens for step in steps], dim=1).tolist()

    logits_by_step = [step.logits for step in steps if step.logits is not None]
    if not logits_by_step:
        return [DraftChain(tokens, logits=None) for tokens in tokens_by_chain]

    logits_by_chain = torch.stack(logits_by_step, dim=1)
    return [DraftChain(tokens, logits) for tokens, logits in zip(tokens_by_chain, logits_by_chain, strict=True)]

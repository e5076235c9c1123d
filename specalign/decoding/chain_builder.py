"""Helps a drafter to draft a chain, one token at a time."""

import torch
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import ExpansionPolicy
from specalign.decoding.sampling import Sampler


class ChainBuilder:
    """Samples a chain from a drafter's logits, and says when the chain is long enough.

    A drafter calls `add` with the logits that follow `tokens[-1]` for as long as `is_open`, and then returns `draft()`.
    """

    def __init__(self, anchor: Tensor, sampler: Sampler, depth: int, expansion_policy: ExpansionPolicy | None) -> None:
        self.tokens = [anchor]  # each [1]
        self.is_open = depth > 0  # whether another token should be drafted
        self._sampler = sampler
        self._max_depth = depth
        self._expansion_policy = expansion_policy
        self._logits: list[Tensor] = []
        self._confidences: list[Tensor] = []

    def add(self, logits: Tensor, confidence: Tensor | None = None) -> bool:
        """Drafts a token from logits [1, vocabulary], and returns whether another should be drafted.

        `confidence` [1] is for a drafter that predicts acceptance. It defaults to the likeliest token's probability.
        """
        token, sampled_logits = self._sampler.draft_token(logits)
        self.tokens.append(token)
        if sampled_logits is not None:
            self._logits.append(sampled_logits)

        if confidence is None and self._expansion_policy:
            confidence = self._sampler.sampling.confidence(logits)
        if confidence is not None:
            self._confidences.append(confidence)

        num_drafted = len(self.tokens) - 1
        self.is_open = num_drafted < self._max_depth
        if self.is_open and self._expansion_policy:
            # A level of a chain has one parent with one child.
            level_confidences = [self._confidences[-1].tolist()]
            self.is_open = bool(self._expansion_policy(level_confidences))
        return self.is_open

    def draft(self) -> Draft:
        """Returns the chain drafted so far."""
        logits = torch.cat(self._logits) if self._logits else None
        confidences = torch.cat(self._confidences) if self._confidences else None
        return Draft.chain(torch.cat(self.tokens), logits, confidences)

"""Helps a drafter to draft a batch of chains, one level at a time."""

import torch
from torch import Tensor

from specalign.decoding.draft import Draft
from specalign.decoding.proposer import DraftRequest


class ChainBuilder:
    """Samples chains from a drafter's logits, and says when they are long enough.

    A drafter calls `add` with the logits that follow `tokens[-1]` until it returns False, and then returns `draft()`.
    """

    def __init__(self, request: DraftRequest) -> None:
        self.tokens = [request.anchors]  # each [batch]
        self._request = request
        self._logits: list[Tensor] = []
        self._confidences: list[Tensor] = []

    @property
    def num_drafted(self) -> int:
        return len(self.tokens) - 1

    def add(self, logits: Tensor, confidences: Tensor | None = None) -> bool:
        """Drafts a token from each row of logits [batch, vocabulary], and returns whether another should be drafted.

        `confidences` [batch] are a drafter's own estimates. The default is the likeliest token's probability.
        """
        request = self._request
        uniforms = None if request.uniforms is None else request.uniforms[:, self.num_drafted]
        tokens, sampled_logits = request.sampling.draft_tokens(logits, uniforms)
        self.tokens.append(tokens)
        if sampled_logits is not None:
            self._logits.append(sampled_logits)

        if confidences is None and request.needs_confidences:
            confidences = request.sampling.confidence(logits)
        if confidences is not None:
            self._confidences.append(confidences.float())

        if self.num_drafted == request.shape.depth:
            return False
        # A level of a chain has one parent with one child.
        expansion_policy = request.expansion_policy
        return expansion_policy is None or expansion_policy(self._confidences[-1][:, None, None]) is not None

    def draft(self) -> Draft:
        """Returns the chains drafted so far."""
        logits = torch.stack(self._logits, dim=1) if self._logits else None
        confidences = torch.stack(self._confidences, dim=1) if self._confidences else None
        return Draft.chain(torch.stack(self.tokens, dim=1), logits, confidences)

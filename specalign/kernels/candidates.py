"""Keeps a drafter's best tokens from each chunk of logits, for a loss that rescores them."""

from typing import NamedTuple

import torch
from torch import Tensor

from specalign.kernels.divergence_types import Chunk


class Candidates(NamedTuple):
    """Holds the tokens with the highest logits. Each field is [depths, tokens, candidates], and has no gradient."""

    token_ids: Tensor  # the target's
    logits: Tensor
    target_probabilities: Tensor


class CandidateCollector:
    """Fills in `candidates`, a chunk at a time. `token_ids` maps the logits' columns to the target's ids."""

    def __init__(self, shape: tuple[int, int, int], token_ids: Tensor | None, device: torch.device) -> None:
        self._token_ids = token_ids
        self.candidates = Candidates(
            token_ids=torch.empty(shape, dtype=torch.long, device=device),
            logits=torch.empty(shape, device=device),
            target_probabilities=torch.empty(shape, device=device),
        )

    def add(self, depth: int, rows: slice, chunk: Chunk) -> None:
        best = chunk.student.topk(self.candidates.logits.shape[-1])
        normalisers = (chunk.teacher + chunk.offsets).logsumexp(-1, keepdim=True)
        probabilities = (chunk.teacher.gather(1, best.indices) - normalisers).exp() * chunk.coverage[:, None]

        token_ids = best.indices if self._token_ids is None else self._token_ids[best.indices]
        self.candidates.token_ids[depth, rows] = token_ids
        self.candidates.logits[depth, rows] = best.values
        self.candidates.target_probabilities[depth, rows] = probabilities

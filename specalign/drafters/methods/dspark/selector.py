"""Defines DFlash 2's selector, which rescores a slot's best tokens given the token drafted before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CandidateSelector(nn.Module):
    """Holds a low-rank bigram table, whose rank components the slot's hidden state weights. Untrained, it adds 0."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        rank = config["dflash_config"]["selector_rank"]
        self.num_candidates: int = config["dflash_config"]["selector_top_k"]

        self.predecessor_codebook = nn.Parameter(torch.randn(config["vocab_size"], rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config["vocab_size"], rank))
        self.hidden_projection = nn.Linear(config["hidden_size"], rank, bias=False)

    def logit_bias(self, states: Tensor, previous_tokens: Tensor, candidates: Tensor) -> Tensor:
        """Returns what is added to the logit of each of the token ids `candidates` [..., candidates].

        `states` [..., hidden] are the LM head's input. Their leading axes broadcast with `previous_tokens` [...].
        """
        queries = F.embedding(previous_tokens, self.predecessor_codebook) * self.hidden_projection(states)
        return (F.embedding(candidates, self.successor_codebook) @ queries[..., None])[..., 0]

    def logits(self, states: Tensor, previous_tokens: Tensor, base_logits: Tensor) -> Tensor:
        """Returns logits [..., vocabulary] that are -inf for every token but the best of `base_logits`."""
        best = base_logits.topk(self.num_candidates)
        scores = best.values + self.logit_bias(states, previous_tokens, best.indices)

        logits = scores.new_full((*previous_tokens.shape, base_logits.shape[-1]), -torch.inf)
        return logits.scatter_(-1, best.indices.expand_as(scores), scores)

"""Defines the Medusa heads, under vLLM's tensor names.

Head k (from 0) reads the target's final hidden state at position t, and predicts token t + k + 2. The target itself
predicts token t + 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.vocabulary import are_distinct_ids
from specalign.drafters.methods.medusa.config import ACCURACIES_KEY, TOP_K
from specalign.drafters.module import DrafterModule
from specalign.target.hidden_states import FINAL_LAYER_ID


class ResidualBlock(nn.Module):
    """Transforms a hidden state for one head. With zero weights it is the identity."""

    def __init__(self, hidden_size: int, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(num_layers))

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers:
            states = states + F.silu(layer(states))
        return states


class Medusa(DrafterModule):
    """Holds a residual block for each head, and either one frozen LM head for all or a trained one for each."""

    aux_layer_ids = (FINAL_LAYER_ID,)
    may_be_zero = ("blocks.",)
    token_map: Tensor | None  # the target's id for each token of the draft vocabulary; None for the whole vocabulary

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        hidden_size = config["hidden_size"]
        num_heads = config["num_heads"]
        draft_vocab_size = config["truncated_vocab_size"]

        self.blocks = nn.ModuleList(ResidualBlock(hidden_size, config["num_hidden_layers"]) for _ in range(num_heads))
        if config["original_lm_head"]:
            self.lm_head = nn.Linear(hidden_size, draft_vocab_size, bias=False).requires_grad_(False)
        else:
            self.lm_heads = nn.ModuleList(
                nn.Linear(hidden_size, draft_vocab_size, bias=False) for _ in range(num_heads)
            )

        token_map = None
        if draft_vocab_size < config["vocab_size"]:
            token_map = torch.zeros(draft_vocab_size, dtype=torch.long)
        self.register_buffer("token_map", token_map)

    def lm_head_weights(self) -> list[Tensor]:
        """Returns the shared LM head's weight alone, or one weight for each head."""
        if self.config["original_lm_head"]:
            return [self.lm_head.weight]
        return [lm_head.get_parameter("weight") for lm_head in self.lm_heads]

    def logits(self, final_states: Tensor, num_heads: int) -> Tensor:
        """Maps final hidden states [batch, hidden] to the first heads' logits [batch, num_heads, draft vocabulary]."""
        head_states = [block(final_states) for block in list(self.blocks)[:num_heads]]
        if self.config["original_lm_head"]:
            return self.lm_head(torch.stack(head_states, dim=1))
        logits = [lm_head(states) for lm_head, states in zip(self.lm_heads, head_states, strict=False)]
        return torch.stack(logits, dim=1)

    def has_valid_vocabulary(self) -> bool:
        return self.token_map is None or are_distinct_ids(self.token_map, self.config["vocab_size"])

    def recomputable(self) -> nn.ModuleList:
        return self.blocks

    def calibrate(self, label_ranks: Tensor) -> None:
        """Stores each head's accuracy at each rank, given where it ranked the validation labels [heads, labels]."""
        device = label_ranks.device
        num_labels = label_ranks.shape[1]
        has_rank = label_ranks[..., None] == torch.arange(TOP_K, device=device)
        counts = has_rank.sum(1)

        # Smoothing keeps a rank that was never right in a small validation set from having an accuracy of zero.
        pseudo_counts = 1 / torch.arange(2, TOP_K + 2, device=device) ** 2
        self.config[ACCURACIES_KEY] = ((counts + pseudo_counts) / (num_labels + 1)).tolist()

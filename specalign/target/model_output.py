"""Defines what a forward pass returns, and the usual choices of the positions for which it computes logits."""

from dataclasses import dataclass

from torch import Tensor

from specalign.target.hidden_states import HiddenStates

# Values for the `logits_at` argument of a forward pass.
ALL_POSITIONS = slice(None)
LAST_POSITION = slice(-1, None)
NO_POSITIONS = slice(0, 0)


@dataclass(frozen=True)
class ModelOutput:
    """Holds the logits and the hidden states that a forward pass was asked for."""

    logits: Tensor  # [batch, positions in `logits_at`, vocabulary]
    hidden_states: HiddenStates  # [batch, tokens, width] for each of `aux_layer_ids`

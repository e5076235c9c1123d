"""Defines how the target's hidden states are keyed by layer id."""

from torch import Tensor

FINAL_LAYER_ID = -1
"""The id of the state that the LM head reads, after the final norm. Any other id h is the input of layer h."""

HiddenStates = dict[int, Tensor]
"""Maps a layer id to its hidden states, whose last dimension is the hidden size."""

"""The interface and the training-time test of drafters that run one layer a step, as EAGLE and MTP heads do.

The drafter's position t pairs the target's hidden state at t with token t + 1, and predicts token t + 2.

In training, every answer token is the anchor of one simulated draft: the newest token, from which that draft starts.
For the anchor at position p, step k (from 0) runs at the drafter's position p + k - 1, reads the true token p + k, and
predicts token p + k + 1. Step 0 reads the target's hidden state at p - 1, and each later step reads the output of the
step before.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.layers import KeysAndValues
from specalign.target.hidden_states import HiddenStates

# Takes the queries [outputs, heads, head size], and the keys and values [tokens, key heads, head size] of every token
# in the pass. Returns the attention's output, shaped like the queries.
Attend = Callable[[Tensor, KeysAndValues], Tensor]


class AutoregressiveDrafter(Protocol):
    """Runs one drafting step. Training and drafting differ only in the attention function that they pass to it."""

    config: dict[str, Any]  # has a Llama config's keys for the attention's heads, and for any sliding window
    aux_layer_ids: tuple[int, ...]

    @property
    def token_ids(self) -> Tensor | None:
        """Returns the target's token id for each of the drafter's logits, or None if the vocabulary is not reduced."""

    def initial_states(self, hidden_states: HiddenStates) -> Tensor:
        """Turns the target's hidden states into the first step's states [tokens, hidden]."""

    def __call__(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend, outputs_at: Tensor | slice = ...
    ) -> Tensor:
        """Maps states [tokens, hidden] to the next step's states [outputs, hidden].

        `states` come from `initial_states` or from an earlier step. `tokens` [tokens] are the ones that follow them,
        and `positions` [tokens] are the states' positions. Tokens outside `outputs_at` give only keys and values.
        """

    def logits(self, states: Tensor) -> Tensor:
        """Maps a step's output [tokens, hidden] to logits [tokens, draft vocabulary]."""


def step_weights(decay: float, num_trained_steps: int, num_steps: int) -> list[float]:
    """Returns the loss weight of each step. Validation may run more steps than are trained."""
    return [decay**step if step < num_trained_steps else 0.0 for step in range(num_steps)]


def training_time_test(
    module: AutoregressiveDrafter, batch: Batch, num_trained_steps: int, decay: float, min_depth: int
) -> tuple[Tensor, Tensor]:
    """Returns the outputs of `unroll` for a batch, and the loss weight of each.

    Validation may measure acceptance to a `min_depth` beyond the trained steps. Those further steps have no weight.
    """
    anchors = Anchors(batch)
    num_steps = max(num_trained_steps, min_depth)
    initial_states = module.initial_states(anchors.hidden_states(module.aux_layer_ids)).float()
    outputs = unroll(module, initial_states, anchors, num_steps)
    return outputs, batch.depth_weights(step_weights(decay, num_trained_steps, num_steps))


def unroll(module: AutoregressiveDrafter, initial_states: Tensor, anchors: Anchors, num_steps: int) -> Tensor:
    """Drafts `num_steps` deep from every anchor at once, given `initial_states` [tokens, hidden] for the whole batch.

    Returns the outputs [steps, labels, hidden], each at the index of the label that it predicts.
    """
    attend = _TrainingTimeTestAttention(anchors)

    # Step 0 computes keys and values for every token, and an output only for the one before each anchor. An anchor at
    # position 0 has no token before it. It uses its own index, and its draft has no weight.
    before_anchors = anchors.columns - anchors.positions.clamp(max=1)
    next_tokens = anchors.context_tokens.roll(-1)
    states = module(initial_states, next_tokens, anchors.context_positions, attend, outputs_at=before_anchors)

    outputs = [states]  # each [anchors, hidden]
    for step in range(1, num_steps):
        states = module(states, anchors.tokens_after(step), anchors.positions + step - 1, attend)
        outputs.append(states)
    return anchors.by_label(outputs)


class _TrainingTimeTestAttention:
    """Computes attention for one step after another, keeping their keys and values as a KV cache would.

    A draft's query sees step 0's keys at every position before its anchor, and its own draft's keys from later steps.
    """

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._steps: list[KeysAndValues] = []

    def __call__(self, queries: Tensor, keys_and_values: KeysAndValues) -> Tensor:
        self._steps.append(keys_and_values)
        context, *later_steps = self._steps

        # Each is [anchors, later steps, key heads, head size]. In step 0 there are no later steps.
        new_keys, _ = keys_and_values
        empty = new_keys.new_zeros(len(queries), 0, *new_keys.shape[1:])
        draft_keys = torch.cat([empty] + [keys[:, None] for keys, _ in later_steps], dim=1)
        draft_values = torch.cat([empty] + [values[:, None] for _, values in later_steps], dim=1)

        return self._anchors.attend(queries[:, None], context, (draft_keys, draft_values))[:, 0]

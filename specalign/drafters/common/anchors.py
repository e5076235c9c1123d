"""Runs a draft from every answer position at once, to train drafters that attend to the target's hidden states.

An anchor is the token that a draft starts from. In decoding it is the newest token of the sequence. In training,
every token that has a label is an anchor, and the tokens before it in its example are its context.
"""

import torch
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.common.layers import KeysAndValues
from specalign.kernels.anchor_attention import choose_anchor_attention
from specalign.kernels.anchor_inputs import AnchorInputs, ContextRanges
from specalign.target.hidden_states import HiddenStates
from specalign.utils.tensors import to_device


class Anchors:
    """Lays a batch's examples end to end without padding, as [columns], and indexes the anchors among those columns.

    A drafter computes only keys and values for the other columns, which are the prompts.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        device = batch.input_ids.device
        columns = batch.columns

        # Each is [columns].
        self._unpadded_indices = to_device(columns.padded_indices, device)
        self.context_tokens = self._unpadded(batch.input_ids)
        self.context_positions = to_device(columns.positions, device)

        # Each is [anchors].
        anchor_columns = columns.with_label
        self.columns = to_device(anchor_columns, device)
        self.tokens = self.context_tokens[self.columns]
        self.positions = self.context_positions[self.columns]

        # An example's first token has no context. It may see itself instead, and its draft has no weight in the loss.
        positions = columns.positions[anchor_columns]
        starts = anchor_columns - positions
        self._ranges = ContextRanges(starts, ends=starts + positions.clip(min=1), device=device)

    def hidden_states(self, aux_layer_ids: tuple[int, ...]) -> HiddenStates:
        """Returns the target's hidden states at these layers, each [columns, width]."""
        return {layer_id: self._unpadded(self._batch.hidden_states[layer_id]) for layer_id in aux_layer_ids}

    def tokens_after(self, count: int) -> Tensor:
        """Returns the token `count` positions after each anchor, as [anchors].

        Past the end of an example this is a token of the next one, which is harmless because no loss is taken there.
        """
        if count == 0:
            return self.tokens
        return self._batch.labels.roll(1 - count)

    @staticmethod
    def by_label(outputs: list[Tensor]) -> Tensor:
        """Stacks one output [anchors, ...] for each depth into [depths, labels, ...].

        Each output is shifted from its anchor to the label that it predicts.
        """
        return torch.stack([output.roll(depth, 0) for depth, output in enumerate(outputs)])

    def attend(self, queries: Tensor, context: KeysAndValues, own: KeysAndValues) -> Tensor:
        """Attends from each anchor's queries to that anchor's context, and to all the keys of its own draft.

        `queries` and the result are [anchors, slots, heads, head size], with a slot for each draft position that is
        computed in this pass. `context` is [columns, key heads, head size], and `own` is
        [anchors, any, key heads, head size].
        """
        attend, _ = choose_anchor_attention(queries.device, queries.dtype, head_size=queries.shape[-1])
        return attend(AnchorInputs(queries, *context, *own), self._ranges)

    def _unpadded(self, values: Tensor) -> Tensor:
        """Turns the batch's padded [rows, columns, ...] into [columns, ...]."""
        return values.flatten(0, 1).index_select(0, self._unpadded_indices)

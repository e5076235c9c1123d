"""Runs a draft from every answer position at once, to train drafters that attend to the target's hidden states.

An anchor is the token that a draft starts from. In decoding it is the newest token of the sequence. In training,
every token that has a label is an anchor, and the tokens before it in its example are its context.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specalign.data.batches import Batch
from specalign.drafters.common.layers import KeysAndValues
from specalign.target.hidden_states import HiddenStates

BLOCK_ANCHORS = 256  # the most anchors whose attention scores are in memory at a time


class Anchors:
    """Lays a batch's examples end to end without padding, as [columns], and indexes the anchors among those columns.

    A drafter computes only keys and values for the other columns, which are the prompts.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        device = batch.input_ids.device

        # An example's last token is only a label, so it has no column.
        self._columns_per_example = [len(example.input_ids) - 1 for example in batch.examples]
        self._anchors_per_example = batch.labels_per_example

        row_lengths = torch.tensor([sum(len(example.input_ids) - 1 for example in row) for row in batch.rows])
        is_token = torch.arange(batch.input_ids.shape[1]) < row_lengths[:, None]
        self._unpadded_indices = is_token.flatten().nonzero()[:, 0].to(device)

        # Each is [columns].
        self.context_tokens = self._unpadded(batch.input_ids)
        self.context_positions = torch.cat([torch.arange(length) for length in self._columns_per_example]).to(device)

        # Each is [anchors]. An example's anchors are its last columns.
        ends = itertools.accumulate(self._columns_per_example)
        ranges = [torch.arange(end - count, end) for end, count in zip(ends, self._anchors_per_example, strict=True)]
        self.columns = torch.cat(ranges).to(device)
        self.tokens = self.context_tokens[self.columns]
        self.positions = self.context_positions[self.columns]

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
        context_keys, context_values = context
        draft_keys, draft_values = own

        # An example's first token has no context. It may see itself instead, and its draft has no weight in the loss.
        context_lengths = self.positions.clamp(min=1)

        examples = zip(
            context_keys.split(self._columns_per_example),
            context_values.split(self._columns_per_example),
            queries.split(self._anchors_per_example),
            draft_keys.split(self._anchors_per_example),
            draft_values.split(self._anchors_per_example),
            context_lengths.split(self._anchors_per_example),
            strict=True,
        )
        attended = []
        for example in examples:
            attended += _attend_in_blocks(*example)
        return torch.cat(attended)

    def _unpadded(self, values: Tensor) -> Tensor:
        """Turns the batch's padded [rows, columns, ...] into [columns, ...]."""
        return values.flatten(0, 1).index_select(0, self._unpadded_indices)


def _attend_in_blocks(
    context_keys: Tensor,
    context_values: Tensor,
    queries: Tensor,
    draft_keys: Tensor,
    draft_values: Tensor,
    context_lengths: Tensor,
) -> list[Tensor]:
    """Computes one example's attention, and returns a tensor for each block of anchors.

    Scores exist for one block at a time, in the backward pass too, so memory is linear in the example's length.
    """
    num_anchors = len(queries)
    if num_anchors <= BLOCK_ANCHORS:
        return [_attend(context_keys, context_values, queries, draft_keys, draft_values, context_lengths)]

    blocks = zip(
        queries.split(BLOCK_ANCHORS),
        draft_keys.split(BLOCK_ANCHORS),
        draft_values.split(BLOCK_ANCHORS),
        context_lengths.split(BLOCK_ANCHORS),
        strict=True,
    )
    attended = []
    end = len(context_keys) - num_anchors
    for block_queries, block_keys, block_values, block_lengths in blocks:
        # No anchor of this block sees a column after the block's last.
        end += len(block_queries)
        block_output = checkpoint(
            _attend,
            context_keys[:end],
            context_values[:end],
            block_queries,
            block_keys,
            block_values,
            block_lengths,
            use_reentrant=False,
        )
        attended.append(block_output)
    return attended


def _attend(
    context_keys: Tensor,
    context_values: Tensor,
    queries: Tensor,
    draft_keys: Tensor,
    draft_values: Tensor,
    context_lengths: Tensor,
) -> Tensor:
    """Computes grouped-query attention, with one softmax over an anchor's context and its draft together.

    The einsum letters are: a anchors, s slots, k key heads, g query heads in a group, d head size, c context columns,
    and o the draft's keys.
    """
    num_columns = len(context_keys)
    num_key_heads = context_keys.shape[1]
    num_draft_keys = draft_keys.shape[1]
    scale = queries.shape[-1] ** -0.5
    queries = (queries * scale).unflatten(2, (num_key_heads, -1))

    is_masked = torch.arange(num_columns, device=context_keys.device) >= context_lengths[:, None, None, None]
    context_scores = torch.einsum("askgd,ckd->kasgc", queries, context_keys).masked_fill(is_masked, -torch.inf)
    draft_scores = torch.einsum("askgd,aokd->kasgo", queries, draft_keys)

    weights = torch.cat([context_scores, draft_scores], dim=-1).softmax(-1)
    context_weights, draft_weights = weights.to(context_values.dtype).split([num_columns, num_draft_keys], dim=-1)

    from_context = torch.einsum("kasgc,ckd->askgd", context_weights, context_values)
    from_draft = torch.einsum("kasgo,aokd->askgd", draft_weights, draft_values)
    return (from_context + from_draft).flatten(2, 3)

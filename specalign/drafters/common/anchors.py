"""Training's view of a batch, for drafters that attend to the target's features: every label drafts at once."""

import itertools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from specalign.data.batches import Batch
from specalign.drafters.common.layers import KeysAndValues
from specalign.target.hidden_states import HiddenStates

BLOCK_ANCHORS = 256


class Anchors:
    """The token at each label's column is the anchor of a draft, and the columns before it are that draft's context.

    Rows are laid end to end with no padding, as [columns]. Nothing is computed for a prompt but keys and values.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch, device = batch, batch.input_ids.device
        self._lengths, self._counts = [len(row.input_ids) - 1 for row in batch.examples], batch.labels_per_example
        widths = torch.tensor([sum(len(row.input_ids) - 1 for row in line) for line in batch.lines])
        is_text = torch.arange(batch.input_ids.shape[1]) < widths[:, None]
        self._text = is_text.flatten().nonzero()[:, 0].to(device)
        self.context_tokens = self._unpadded(batch.input_ids)
        self.context_positions = torch.cat([torch.arange(length) for length in self._lengths]).to(device)
        ends = zip(itertools.accumulate(self._lengths), self._counts, strict=True)
        self.columns = torch.cat([torch.arange(end - count, end) for end, count in ends]).to(device)
        self.tokens, self.positions = self.context_tokens[self.columns], self.context_positions[self.columns]

    def _unpadded(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._text)

    def hidden_states(self, aux_layer_ids: tuple[int, ...]) -> HiddenStates:
        return {layer_id: self._unpadded(self._batch.hidden_states[layer_id]) for layer_id in aux_layer_ids}

    def tokens_after(self, count: int) -> Tensor:
        """[anchors]. Past the end of a row these are another's, but no label lies there."""
        return self._batch.labels.roll(1 - count) if count else self.tokens

    @staticmethod
    def by_label(outputs: list[Tensor]) -> Tensor:
        """For each depth an output [anchors, ...] -> [depths, labels, ...], each beside the label that it guesses."""
        return torch.stack([output.roll(depth, 0) for depth, output in enumerate(outputs)])

    def attend(self, queries: Tensor, context: KeysAndValues, own: KeysAndValues) -> Tensor:
        """queries [anchors, slots, heads, head size] see their context, and all that their own draft has.

        context is [columns, key heads, head size], and own is [anchors, any, key heads, head size]. Scores exist for
        one block of anchors at a time, in the backward pass too, so memory grows with the length and not its square.
        """
        # A first token has no context, and its draft has no weight.
        drafts = (part.split(self._counts) for part in (queries, *own, self.positions.clamp(min=1)))
        attended = []
        for keys, values, *draft in zip(*(part.split(self._lengths) for part in context), *drafts, strict=True):
            if len(draft[0]) <= BLOCK_ANCHORS:
                attended.append(_attend(keys, values, *draft))
                continue
            end = len(keys) - len(draft[0])
            for block in zip(*(part.split(BLOCK_ANCHORS) for part in draft), strict=True):
                end += len(block[0])
                attended.append(checkpoint(_attend, keys[:end], values[:end], *block, use_reentrant=False))
        return torch.cat(attended)


def _attend(
    keys: Tensor, values: Tensor, queries: Tensor, own_keys: Tensor, own_values: Tensor, reach: Tensor
) -> Tensor:
    # Anchors, slots, key heads, the query heads in a group, and head size; c is the context and o the draft's own.
    queries = (queries * queries.shape[-1] ** -0.5).unflatten(2, (keys.shape[1], -1))
    is_hidden = torch.arange(len(keys), device=keys.device) >= reach[:, None, None, None]
    scores = torch.einsum("askgd,ckd->kasgc", queries, keys).masked_fill(is_hidden, -torch.inf)
    weights = torch.cat([scores, torch.einsum("askgd,aokd->kasgo", queries, own_keys)], dim=-1).softmax(-1)
    of_context, of_own = weights.to(values.dtype).split([len(keys), own_keys.shape[1]], dim=-1)
    attended = torch.einsum("kasgc,ckd->askgd", of_context, values)
    return (attended + torch.einsum("kasgo,aokd->askgd", of_own, own_values)).flatten(2, 3)

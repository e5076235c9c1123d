"""Defines the inputs of `anchor_attention.py`, and the log-sum-exp merge that its fused versions share.

The einsum letters in those files are: a anchors, s slots, k key heads, g query heads in a group, d head size,
c context columns, and o the draft's own keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from specalign.utils.tensors import to_device

BLOCK_ANCHORS = 256  # the most anchors whose mask or scores are in memory at a time
# A block computes the scores of every example that it touches, so a batch of few columns gets smaller blocks.
_MIN_BLOCK_ANCHORS = 32
_COLUMNS_PER_BLOCK_ANCHOR = 10


class AnchorInputs(NamedTuple):
    """Holds the tensors of one attention call. A slot is a draft position that is computed in this call."""

    queries: Tensor  # [anchors, slots, heads, head size]
    context_keys: Tensor  # [columns, key heads, head size]
    context_values: Tensor
    own_keys: Tensor  # [anchors, any, key heads, head size]; every slot sees all of them
    own_values: Tensor


class Block(NamedTuple):
    """Names some consecutive anchors, and the columns that any of them sees."""

    anchors: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class ContextRanges:
    """Says that anchor i sees the columns from `starts[i]` to before `ends[i]`, which is at least one column.

    Both arrays ascend. They are on the host, so choosing the blocks to compute needs no read of the device.
    """

    starts: NDArray
    ends: NDArray
    device: torch.device
    block_masks: dict[int, Any] = field(default_factory=dict)  # flex attention's, by the number of slots

    def blocks(self) -> Iterator[Block]:
        wanted_size = int(self.ends[-1]) // _COLUMNS_PER_BLOCK_ANCHOR
        block_size = min(BLOCK_ANCHORS, _MIN_BLOCK_ANCHORS * max(1, wanted_size // _MIN_BLOCK_ANCHORS))
        for first in range(0, len(self.starts), block_size):
            anchors = slice(first, first + block_size)
            yield Block(anchors, columns=slice(int(self.starts[first]), int(self.ends[anchors][-1])))

    def is_masked(self, block: Block) -> Tensor:
        """Returns [anchors, columns] for one block: whether the anchor does not see the column."""
        starts, ends = self._on_device[:, block.anchors, None]
        columns = torch.arange(block.columns.start, block.columns.stop, device=self.device)
        return (columns < starts) | (columns >= ends)

    @cached_property
    def _on_device(self) -> Tensor:
        return torch.stack([to_device(self.starts, self.device), to_device(self.ends, self.device)])


def own_scores(queries: Tensor, own_keys: Tensor) -> Tensor:
    """Returns the scaled scores [anchors, slots, key heads, group, own keys] of each draft's own keys."""
    grouped = queries.unflatten(2, (own_keys.shape[2], -1))
    return torch.einsum("askgd,aokd->askgo", grouped, own_keys) * queries.shape[-1] ** -0.5


def merge_own_keys(inputs: AnchorInputs, from_context: Tensor, context_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Extends a softmax over the context with each draft's own keys, and returns the new output and log-sum-exp.

    `from_context` is shaped like the queries, and `context_lse` is [anchors, slots, heads].
    """
    if inputs.own_keys.shape[1] == 0:
        return from_context, context_lse

    # In this softmax the whole context counts as one key, whose score is its log-sum-exp.
    scores = own_scores(inputs.queries, inputs.own_keys).flatten(2, 3)
    scores = torch.cat([context_lse[..., None], scores.to(context_lse.dtype)], dim=-1)
    lse = scores.logsumexp(-1)
    weights = (scores - lse[..., None]).exp().to(from_context.dtype)

    own_weights = weights[..., 1:].unflatten(2, (inputs.own_values.shape[2], -1))
    from_own = torch.einsum("askgo,aokd->askgd", own_weights, inputs.own_values).flatten(2, 3)
    return torch.addcmul(from_own, from_context, weights[..., :1]), lse

"""Attention for training, in which every row drafts a chain at once."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCK_ROWS = 256


class UnrolledAttention:
    """Row t sees the rows of its own text up to t from the first step, and only itself from the later ones.

    Later steps may leave out the first rows. Scores exist for one block of rows at a time, in the backward pass too,
    so memory grows with the length and not with its square.
    """

    def __init__(self, positions: Tensor | None) -> None:
        """positions [lines, rows] restarts at each text of a packed line."""
        self._positions = positions
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        group, num_rows = queries.shape[1] // keys.shape[1], queries.shape[2]
        self._keys.append(keys.repeat_interleave(group, dim=1))
        self._values.append(values.repeat_interleave(group, dim=1))
        num_steps = len(self._keys)
        if num_steps == 1 and self._positions is None:
            return F.scaled_dot_product_attention(queries, self._keys[0], self._values[0], is_causal=True)
        if num_rows <= BLOCK_ROWS:
            return self._block(queries, slice(0, num_rows), num_steps)
        blocks = [slice(start, min(start + BLOCK_ROWS, num_rows)) for start in range(0, num_rows, BLOCK_ROWS)]
        parts = [checkpoint(self._block, queries, rows, num_steps, use_reentrant=False) for rows in blocks]
        return torch.cat(parts, dim=2)

    def _block(self, queries: Tensor, rows: slice, num_steps: int) -> Tensor:
        skipped = self._keys[0].shape[2] - queries.shape[2]
        end = skipped + rows.stop
        columns = torch.arange(end, device=queries.device)
        distance = columns[skipped + rows.start :, None] - columns
        hidden = distance < 0
        if self._positions is not None:
            hidden = hidden | (distance > self._positions[:, None, skipped + rows.start : end, None])
        queries = queries[:, :, rows] * queries.shape[-1] ** -0.5
        context = (queries @ self._keys[0][:, :, :end].mT).masked_fill(hidden, -torch.inf)
        own = [(queries * step[:, :, rows]).sum(-1, keepdim=True) for step in self._keys[1:num_steps]]
        weights = torch.cat([context, *own], dim=-1).softmax(-1)
        attended = weights[..., :end] @ self._values[0][:, :, :end]
        for index, step in enumerate(self._values[1:num_steps]):
            attended = attended + weights[..., end + index, None] * step[:, :, rows]
        return attended

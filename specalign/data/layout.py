"""Lays out the examples of a training batch in a rectangle of tokens.

The indices are worked out with NumPy on the host. So a batch takes the same few tensor operations however many examples
it has, and none of them reads the device.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specalign.data.example import Example
from specalign.utils.tensors import to_device

Rows = Sequence[Sequence[Example]]
"""The examples in each row of the rectangle. A row has several if it is packed."""

RowsKey = tuple[tuple[tuple[int, ...], ...], ...]


class Columns:
    """Indexes the columns that hold a token, example after example. Each array has one entry for each of them."""

    def __init__(self, rows: Rows) -> None:
        self._examples = examples_in(rows)
        row_lengths = np.array([sum(example.num_inputs for example in row) for row in rows])
        self.shape = (len(rows), int(row_lengths.max()))

        # The index in the flattened rectangle, and the position in the example.
        self.padded_indices = np.flatnonzero(np.arange(self.shape[1]) < row_lengths[:, None])
        self.positions = counting_up([example.num_inputs for example in self._examples])

        self.input_ids = _joined(example.input_ids[:-1] for example in self._examples)
        self.next_ids = _joined(example.input_ids[1:] for example in self._examples)
        self.with_label = np.flatnonzero(_joined(example.loss_mask[1:] for example in self._examples))

    def padded(self, values: NDArray) -> NDArray:
        """Lays one value for each column out as [rows, columns], with zeros as the padding."""
        rectangle = np.zeros(self.shape, values.dtype)
        rectangle.flat[self.padded_indices] = values
        return rectangle

    def of_examples(self, is_chosen: NDArray) -> NDArray:
        """Returns the `padded_indices` of the chosen examples."""
        return self.padded_indices[np.repeat(is_chosen, [example.num_inputs for example in self._examples])]


@dataclass(frozen=True)
class BatchLayout:
    """Each row of the rectangle holds one example, or several when packed, and is padded on the right."""

    rows: Rows
    columns: Columns
    input_ids: Tensor  # [rows, columns]: each example without its last token
    positions: Tensor | None  # [rows, columns]: from 0 in each example; None unless a row holds several

    @property
    def examples(self) -> list[Example]:
        return examples_in(self.rows)


def lay_out(rows: Rows, device: torch.device) -> BatchLayout:
    columns = Columns(rows)
    is_packed = any(len(row) > 1 for row in rows)
    return BatchLayout(
        rows=rows,
        columns=columns,
        input_ids=to_device(columns.padded(columns.input_ids), device),
        positions=to_device(columns.padded(columns.positions), device) if is_packed else None,
    )


def arrange(examples: Sequence[Example], pack_to: int | None) -> Rows:
    """Gives each example a row or, with `pack_to`, packs them into rows of that many tokens.

    Packing puts each example, longest first, into the emptiest row, and starts a new row if it does not fit there.
    """
    if not pack_to:
        return [[example] for example in examples]

    rows: list[list[Example]] = []
    widths: list[int] = []
    for example in sorted(examples, key=lambda example: -example.num_inputs):
        if not rows or min(widths) + example.num_inputs > pack_to:
            rows.append([])
            widths.append(0)
        emptiest = widths.index(min(widths))
        rows[emptiest].append(example)
        widths[emptiest] += example.num_inputs
    return rows


def examples_in(rows: Rows) -> list[Example]:
    return [example for row in rows for example in row]


def rows_key(rows: Rows) -> RowsKey:
    """Returns a dict key that is equal for batches with the same tokens in the same places."""
    return tuple(tuple(tuple(example.input_ids) for example in row) for row in rows)


def counting_up(lengths: Sequence[int]) -> NDArray:
    """Joins one range from 0 for each length: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.concatenate([np.arange(length) for length in lengths])


def _joined(lists: Iterable[list[int]]) -> NDArray:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int64)

"""Lays out the examples of a training batch in a rectangle of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specalign.data.example import Example


@dataclass(frozen=True)
class BatchLayout:
    """Each row of the rectangle holds one example, or several when packed, and is padded on the right."""

    rows: Sequence[Sequence[Example]]
    input_ids: Tensor  # [rows, columns]: each example without its last token
    positions: Tensor | None  # [rows, columns]: from 0 in each example; None unless a row holds several

    @property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row]


def lay_out(rows: Sequence[Sequence[Example]], values: Callable[[Example], Tensor]) -> Tensor:
    """Joins the `values` of each row's examples, and pads the rows to one length."""
    joined = [torch.cat([values(example) for example in row]) for row in rows]
    return pad_sequence(joined, batch_first=True)

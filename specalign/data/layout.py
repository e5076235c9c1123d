"""Lays out the examples of a training batch in a rectangle of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specalign.data.example import Example


@dataclass(frozen=True)
class BatchLayout:
    """Each line of the rectangle holds one example, or several when packed, and is padded on the right."""

    lines: Sequence[Sequence[Example]]
    input_ids: Tensor  # [lines, columns]: each example without its last token
    positions: Tensor | None  # [lines, columns]: from 0 in each example; None unless a line holds several

    @property
    def examples(self) -> list[Example]:
        return [example for line in self.lines for example in line]


def lay_out(lines: Sequence[Sequence[Example]], values: Callable[[Example], Tensor]) -> Tensor:
    """Joins the `values` of each line's examples, and pads the lines to one length."""
    joined = [torch.cat([values(example) for example in line]) for line in lines]
    return pad_sequence(joined, batch_first=True)

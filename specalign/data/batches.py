"""Builds a training batch: examples, their labels and the target's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import BatchLayout, lay_out
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.utils.digests import derive_seed


@dataclass(frozen=True)
class Batch(BatchLayout):
    """Adds hidden states and labels to a layout. The padding is on the right, where causal attention never looks.

    A label is a token that the target wrote. It belongs to the column before it, where the target's distribution
    predicted it, and that distribution is the drafter's teacher.
    """

    hidden_states: HiddenStates  # [rows, columns, width] for each layer; FINAL_LAYER_ID is always there
    labels: Tensor  # [labels]: token ids, example after example
    label_rows: Tensor  # [labels]
    label_columns: Tensor  # [labels]

    @property
    def label_positions(self) -> Tensor:
        """Returns [labels]: the position of each label's column within its example."""
        if self.positions is None:
            return self.label_columns
        return self.positions[self.label_rows, self.label_columns]

    @property
    def labels_per_example(self) -> list[int]:
        return [sum(example.loss_mask) for example in self.examples]

    def at_labels(self, states: Tensor, back: int = 0) -> Tensor:
        """Gathers [labels, width] from `states` [rows, columns, width], `back` positions before each label's column.

        It never reaches further back than the start of the label's example.
        """
        columns = self.label_columns - self.label_positions.clamp(max=back)
        return states[self.label_rows, columns]

    def depth_weights(self, weights: Sequence[float]) -> Tensor:
        """Returns the loss weights [depths, labels], given one weight for each draft depth.

        An answer's first token comes from the prefill, so at depth k (from 0) its first k + 1 labels have no weight.
        """
        index_in_answer = torch.cat([torch.arange(count) for count in self.labels_per_example])
        index_in_answer = index_in_answer.to(self.labels.device)
        return torch.stack([(index_in_answer > depth) * float(weight) for depth, weight in enumerate(weights)])

    def uniforms(self, width: int, seed: int) -> Tensor:
        """Draws uniform random numbers [tokens, width], example after example.

        Each example has its own seed, so its numbers do not depend on its batch or on the rank that has it.
        """
        generator = torch.Generator(self.input_ids.device)
        draws = []
        for example in self.examples:
            generator.manual_seed(derive_seed(seed, example.row_id))
            draws.append(torch.rand((_num_columns(example), width), generator=generator, device=generator.device))
        return torch.cat(draws)


@torch.no_grad()
def make_batch(
    examples: Sequence[Example], aux_layer_ids: Sequence[int], source: HiddenStateSource, pack_to: int | None = None
) -> Batch:
    """Lays out the examples, packed into rows of `pack_to` tokens if that is given, and reads their hidden states."""

    def on_device(values: Sequence[int]) -> Tensor:
        # A blocking copy would make the host wait for the device.
        return torch.tensor(values, dtype=torch.long).to(source.device, non_blocking=True)

    rows = _pack(examples, pack_to) if pack_to else [[example] for example in examples]
    input_ids = lay_out(rows, lambda example: on_device(example.input_ids[:-1]))
    next_ids = lay_out(rows, lambda example: on_device(example.input_ids[1:]))
    has_label = lay_out(rows, lambda example: on_device(example.loss_mask[1:])).bool()
    positions = None
    if len(rows) < len(examples):
        positions = lay_out(rows, lambda example: torch.arange(_num_columns(example), device=source.device))

    layer_ids = sorted({FINAL_LAYER_ID, *aux_layer_ids})
    hidden_states = source.read(BatchLayout(rows, input_ids, positions), layer_ids)
    label_rows, label_columns = has_label.nonzero(as_tuple=True)
    return Batch(
        rows=rows,
        input_ids=input_ids,
        positions=positions,
        hidden_states=hidden_states,
        labels=next_ids[has_label],
        label_rows=label_rows,
        label_columns=label_columns,
    )


def _pack(examples: Sequence[Example], max_columns: int) -> list[list[Example]]:
    """Puts each example, longest first, into the emptiest row, and starts a new row if it does not fit there."""
    rows: list[list[Example]] = []
    widths: list[int] = []
    for example in sorted(examples, key=lambda example: -len(example.input_ids)):
        if not rows or min(widths) + _num_columns(example) > max_columns:
            rows.append([])
            widths.append(0)
        emptiest = widths.index(min(widths))
        rows[emptiest].append(example)
        widths[emptiest] += _num_columns(example)
    return rows


def _num_columns(example: Example) -> int:
    """Returns an example's width in a batch. Its last token is only a label, and is never an input."""
    return len(example.input_ids) - 1

"""Rows and the target's features, as a drafter trains on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import BatchLayout, lay_out
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.utils.files import derive_seed


@dataclass(frozen=True)
class Batch(BatchLayout):
    """A line holds one row, or several when packed. Lines are padded on the right, where causal attention never looks.

    A label is a column u whose next token the target wrote; its teacher is the target's distribution at u.
    """

    hidden_states: HiddenStates  # each [lines, columns, width]; FINAL is always there
    labels: Tensor  # [labels]: those next tokens, row after row
    label_lines: Tensor  # [labels]
    label_columns: Tensor  # [labels]

    @property
    def label_positions(self) -> Tensor:
        return self.label_columns if self.positions is None else self.positions[self.label_lines, self.label_columns]

    @property
    def labels_per_example(self) -> list[int]:
        return [sum(row.loss_mask) for row in self.examples]

    def at_labels(self, states: Tensor, back: int = 0) -> Tensor:
        """states [lines, columns, width] -> [labels, width], read `back` positions before each label."""
        return states[self.label_lines, self.label_columns - self.label_positions.clamp(max=back)]

    def depth_weights(self, weights: Sequence[float]) -> Tensor:
        """[depths, labels]. An answer's first token comes from the prefill, so depth k (from 0) skips k + 1 labels."""
        places = torch.cat([torch.arange(count) for count in self.labels_per_example]).to(self.labels.device)
        return torch.stack([(places > depth) * float(weight) for depth, weight in enumerate(weights)])

    def uniforms(self, width: int, seed: int) -> Tensor:
        """Random [tokens, width], row after row. A row's do not depend on its batch, or on the rank that has it."""
        generator = torch.Generator(self.input_ids.device)

        def draw(row: Example) -> Tensor:
            generator.manual_seed(derive_seed(seed, row.row_id))
            return torch.rand((len(row.input_ids) - 1, width), generator=generator, device=generator.device)

        return torch.cat([draw(row) for row in self.examples])


def _pack(rows: Sequence[Example], num_columns: int) -> list[list[Example]]:
    """Longest first, each into the emptiest of as few lines as will do."""
    lines: list[list[Example]] = []
    widths: list[int] = []
    for row in sorted(rows, key=lambda row: -len(row.input_ids)):
        if not lines or min(widths) + len(row.input_ids) - 1 > num_columns:
            lines.append([])
            widths.append(0)
        emptiest = widths.index(min(widths))
        lines[emptiest].append(row)
        widths[emptiest] += len(row.input_ids) - 1
    return lines


@torch.no_grad()
def make_batch(
    examples: Sequence[Example], aux_layer_ids: Sequence[int], source: HiddenStateSource, pack_to: int | None = None
) -> Batch:
    """Lays out the examples, packed into lines of `pack_to` tokens if that is given, and reads their hidden states."""

    def on_device(values: Sequence[int]) -> Tensor:
        # A blocking copy would make the host wait for the device.
        return torch.tensor(values, dtype=torch.long).to(source.device, non_blocking=True)

    lines = _pack(examples, pack_to) if pack_to else [[example] for example in examples]
    input_ids = lay_out(lines, lambda example: on_device(example.input_ids[:-1]))
    next_ids = lay_out(lines, lambda example: on_device(example.input_ids[1:]))
    has_label = lay_out(lines, lambda example: on_device(example.loss_mask[1:])).bool()
    positions = None
    if len(lines) < len(examples):
        positions = lay_out(lines, lambda example: torch.arange(len(example.input_ids) - 1, device=source.device))

    layer_ids = sorted({FINAL_LAYER_ID, *aux_layer_ids})
    hidden_states = source.read(BatchLayout(lines, input_ids, positions), layer_ids)
    label_lines, label_columns = has_label.nonzero(as_tuple=True)
    return Batch(
        lines=lines,
        input_ids=input_ids,
        positions=positions,
        hidden_states=hidden_states,
        labels=next_ids[has_label],
        label_lines=label_lines,
        label_columns=label_columns,
    )

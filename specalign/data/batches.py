"""Rows and the target's features, as a drafter trains on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specalign.data.example import Example
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.target.runner import FINAL_LAYER_ID, NO_POSITIONS, HiddenStates, ModelRunner
from specalign.utils.files import derive_seed


@dataclass(frozen=True)
class Batch:
    """A line holds one row, or several when packed. Lines are padded on the right, where causal attention never looks.

    A label is a column u whose next token the target wrote; its teacher is the target's distribution at u.
    """

    lines: Sequence[Sequence[Example]]
    input_ids: Tensor  # [lines, columns]: each row without its last token
    positions: Tensor | None  # [lines, columns]: from 0 in each row; None unless a line holds several
    hidden_states: HiddenStates  # each [lines, columns, width]; FINAL is always there
    labels: Tensor  # [labels]: those next tokens, row after row
    label_lines: Tensor  # [labels]
    label_columns: Tensor  # [labels]

    @property
    def label_positions(self) -> Tensor:
        return self.label_columns if self.positions is None else self.positions[self.label_lines, self.label_columns]

    @property
    def examples(self) -> list[Example]:
        return [row for line in self.lines for row in line]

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


def _laid_out(lines: Sequence[Sequence[Example]], values: Callable[[Example], Tensor]) -> Tensor:
    return pad_sequence([torch.cat([values(row) for row in line]) for line in lines], batch_first=True)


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
    rows: Sequence[Example],
    aux_layer_ids: Sequence[int],
    target: ModelRunner,
    cache: HiddenStateStore,
    pack_to: int | None = None,
) -> Batch:
    aux_layer_ids = sorted({FINAL_LAYER_ID, *aux_layer_ids})
    lines = _pack(rows, pack_to) if pack_to else [[row] for row in rows]
    input_ids = _laid_out(lines, lambda row: target.tensor(row.input_ids[:-1]))
    next_ids = _laid_out(lines, lambda row: target.tensor(row.input_ids[1:]))
    has_label = _laid_out(lines, lambda row: target.tensor(row.loss_mask[1:])).bool()
    positions = None
    if len(lines) < len(rows):
        positions = _laid_out(lines, lambda row: torch.arange(len(row.input_ids) - 1, device=target.device))

    def stored(layer_id: int) -> Tensor:
        states = _laid_out(lines, lambda row: cache.read(row.row_id, layer_id)[: len(row.input_ids) - 1])
        return states.to(target.device, target.placement.dtype)

    if all(cache.has(row.row_id, aux_layer_ids) for row in rows):
        hidden_states = {layer_id: stored(layer_id) for layer_id in aux_layer_ids}
    else:
        hidden_states = target(
            input_ids, aux_layer_ids=aux_layer_ids, logits_at=NO_POSITIONS, positions=positions
        ).hidden_states
    return Batch(lines, input_ids, positions, hidden_states, next_ids[has_label], *has_label.nonzero(as_tuple=True))

"""Builds a training batch: examples, their labels and the target's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import BatchLayout, arrange, counting_up, lay_out
from specalign.kernels.keyed_random import keyed_uniforms
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.utils.digests import derive_seed
from specalign.utils.tensors import to_device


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
        index_in_answer = counting_up(self.labels_per_example)
        has_weight = index_in_answer > np.arange(len(weights))[:, None]
        return to_device(has_weight * np.array(weights)[:, None], self.labels.device, torch.float32)

    def uniforms(self, width: int, seed: int) -> Tensor:
        """Draws uniform random numbers [tokens, width], example after example.

        Each example has its own seed, so its numbers do not depend on its batch or on the rank that has it.
        """
        seeds = np.array([derive_seed(seed, example.row_id) for example in self.examples], np.uint64)
        lengths = [example.num_inputs for example in self.examples]
        return keyed_uniforms(seeds.repeat(lengths), self.columns.positions, width, self.input_ids.device)


def layer_ids_to_read(aux_layer_ids: Sequence[int]) -> list[int]:
    """Adds the final layer, from which the teacher's logits are computed, to the layers that a drafter reads."""
    return sorted({FINAL_LAYER_ID, *aux_layer_ids})


@torch.no_grad()
def make_batch(
    examples: Sequence[Example], aux_layer_ids: Sequence[int], source: HiddenStateSource, pack_to: int | None = None
) -> Batch:
    """Lays out the examples, packed into rows of `pack_to` tokens if that is given, and reads their hidden states."""
    layout = lay_out(arrange(examples, pack_to), source.device)
    columns = layout.columns
    label_rows, label_columns = np.unravel_index(columns.padded_indices[columns.with_label], columns.shape)
    return Batch(
        **vars(layout),
        hidden_states=source.read(layout, layer_ids_to_read(aux_layer_ids)),
        labels=to_device(columns.next_ids[columns.with_label], source.device),
        label_rows=to_device(label_rows, source.device),
        label_columns=to_device(label_columns, source.device),
    )

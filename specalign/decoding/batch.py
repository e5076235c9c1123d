"""Turns the running sequences into the tensors that a round takes, padded to a size that has a graph."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.random_numbers import round_uniforms
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Sequence
from specalign.target.step import Slots
from specalign.utils.tensors import to_device


def bucket(size: int) -> int:
    """Rounds up to one of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, which are the sizes that get a graph."""
    if size <= 4:
        return size
    power_of_two = 1 << (size - 1).bit_length()
    three_quarters = 3 * power_of_two // 4
    return three_quarters if size <= three_quarters else power_of_two


class RoundInputs(NamedTuple):
    """Holds what the device must know about the sequences in a round."""

    slots: Slots
    lengths: Tensor  # [batch]: entries in the target's cache, which is also the anchor's position
    anchors: Tensor  # [batch]: each sequence's newest token
    uniforms: Tensor | None  # [batch, levels, uses], from `round_uniforms`; None when greedy
    sampling: SamplingParams


@dataclass(frozen=True)
class Batch:
    """Lists the sequences of one round, on the host. They all have the same sampling parameters.

    A captured round has padding rows after them. Each uses a free slot, and its result is ignored.
    """

    sequences: list[Sequence]
    device: torch.device
    is_captured: bool = False
    padding_slots: abc.Sequence[int] = ()
    shared_prefix_length: int = 0  # free slots keep that prefix, so padding rows must not overwrite it

    @property
    def size(self) -> int:
        """Returns the number of rows, padding included."""
        return len(self.sequences) + len(self.padding_slots)

    @property
    def sampling(self) -> SamplingParams:
        return self.sequences[0].request.sampling

    def bucketed(self, num_tokens: int) -> int:
        """Returns the width to which this round pads a row of `num_tokens` tokens."""
        return bucket(num_tokens) if self.is_captured else num_tokens

    def per_row(self, values: list[int], padding: int = 0) -> Tensor:
        """Copies one value for each sequence to the device, and adds `padding` for each padding row."""
        return to_device(values + [padding] * len(self.padding_slots), self.device)

    def slots(self, num_new_entries: int) -> Slots:
        """Returns the rows' slots, for passes that use at most `num_new_entries` entries after the anchor's."""
        indices = [sequence.slot for sequence in self.sequences]
        on_device = to_device([*indices, *self.padding_slots], self.device)
        if self.is_captured:
            return Slots(on_device)

        width = max(len(sequence.token_ids) for sequence in self.sequences) + num_new_entries
        is_consecutive = indices == list(range(indices[0], indices[0] + len(indices)))
        return Slots(on_device, width=width, first=indices[0] if is_consecutive else None)

    def inputs(self, max_depth: int, max_nodes: int) -> RoundInputs:
        """Returns the inputs of a round whose drafts have at most this depth and this many drafted tokens."""
        sequences = self.sequences
        lengths = [len(sequence.token_ids) - 1 for sequence in sequences]

        uniforms = None
        if not self.sampling.is_greedy:
            zeros = [0] * len(self.padding_slots)
            seeds = [sequence.seed for sequence in sequences] + zeros
            positions = [length + 1 for length in lengths] + zeros
            uniforms = to_device(round_uniforms(seeds, positions, max_depth + 1), self.device, torch.float32)

        return RoundInputs(
            slots=self.slots(num_new_entries=max_nodes),
            lengths=self.per_row(lengths, padding=self.shared_prefix_length),
            anchors=self.per_row([sequence.token_ids[-1] for sequence in sequences]),
            uniforms=uniforms,
            sampling=self.sampling,
        )

"""Holds the states of a model's linear-attention, Mamba and convolution layers, for each slot of its cache.

A slot keeps its last few states in a ring, where the state after n tokens is at index n modulo the ring's size. So a
rejected chain is rolled back as it is in the KV cache, just by passing a shorter length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specalign.target.step import Step

RECURRENT = "recurrent"
CONVOLUTION = "convolution"


class StateName(NamedTuple):
    kind: str
    layer_index: int
    state_index: int  # a layer may have several of one kind


class RecurrentStates:
    """Holds one ring [slots, ring size, ...] for each state of each layer, allocated on first use."""

    def __init__(self, num_slots: int, max_pass_tokens: int) -> None:
        """A pass of up to `max_pass_tokens` tokens can be rolled back to any of them, and can be run again."""
        self.max_pass_tokens = max_pass_tokens
        self._num_slots = num_slots
        self._ring_size = max_pass_tokens + 1
        self.rings: dict[StateName, Tensor] = {}
        self._after_prefix: dict[StateName, Tensor] = {}

    @property
    def num_bytes(self) -> int:
        return sum(ring.nbytes for ring in self.rings.values())

    def num_kept(self, step: Step) -> int:
        """Returns after how many of a pass's last tokens the state is kept. A long pass is a prefill, and keeps one."""
        num_tokens = step.entries.shape[1]
        return num_tokens if num_tokens <= self.max_pass_tokens else 1

    def read(self, name: StateName, step: Step) -> Tensor | None:
        """Returns a copy of each row's state before the pass, or None if no pass has written this state yet."""
        if name not in self.rings:
            return None
        return self.rings[name][step.layout.slots, step.layout.lengths % self._ring_size]

    def write(self, name: StateName, step: Step, states: Tensor) -> None:
        """Stores the states [batch, kept, ...] that follow each of the pass's last tokens."""
        if name not in self.rings:
            self.rings[name] = states.new_zeros(self._num_slots, self._ring_size, *states.shape[2:])

        lengths = step.entries[:, -states.shape[1] :] + 1
        ring = self.rings[name]
        ring[step.layout.slots[:, None], lengths % self._ring_size] = states.to(ring.dtype)

    def keep_prefix(self, length: int) -> None:
        """Remembers the states of slot 0, which has just read the `length` tokens that all prompts start with."""
        self._after_prefix = {name: ring[0, length % self._ring_size].clone() for name, ring in self.rings.items()}

    def restart(self, slots: Tensor, length: int) -> None:
        """Gives these slots the states of a new sequence, which has read nothing or else the shared prefix."""
        for name, ring in self.rings.items():
            state = self._after_prefix[name] if length else torch.zeros_like(ring[0, 0])
            ring[slots, length % self._ring_size] = state

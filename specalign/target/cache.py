"""The KV cache of every model and drafter, for one sequence or a batch.

A running sequence owns a slot, and its token at position i is entry i of that slot. (In vLLM a slot is one token's
place.) The cache holds no lengths. Each pass is given them as a tensor (`step.py`), so a rejected chain is rolled back
just by passing a shorter length. A hybrid model's recurrent states have slots too (`recurrent_states.py`).
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.target.hidden_states import HiddenStates
from specalign.target.recurrent_states import RecurrentStates
from specalign.target.step import Step

# The capacity is rounded up, so that requests of similar lengths reuse the memory and its graphs. It goes in steps of
# at least this many entries, and in this many steps from one power of two to the next.
_MIN_CAPACITY_STEP = 128
_STEPS_PER_DOUBLING = 8

_TOKENS = "tokens"


def round_capacity(num_entries: int) -> int:
    """Returns the capacity of a slot that must hold this many entries."""
    power_of_two_below = (1 << num_entries.bit_length()) // 2
    step = max(_MIN_CAPACITY_STEP, power_of_two_below // _STEPS_PER_DOUBLING)
    return math.ceil(num_entries / step) * step


class SlotCache:
    """Holds each layer's keys and values as [slots, key heads, capacity, head size], allocated on first use.

    The target's cache also holds the token ids, and the hidden states that drafters or `stage=generate` ask for. They
    are stored as if they had one head, so they grow and roll back with the keys.

    A sliding-window layer keeps its whole history too. A ring buffer would overwrite entries that a rollback needs.
    """

    def __init__(self, device: torch.device, num_slots: int = 0, capacity: int = 0, max_pass_tokens: int = 1) -> None:
        """`max_pass_tokens` is the longest pass that recurrent layers can roll back. Attention has no such limit."""
        self.device = device
        self.num_slots = num_slots
        self.capacity = capacity
        self.version = 0  # changes when the buffers move, which invalidates every graph that was captured on them
        # PyTorch's attention multiplies unfilled entries by a weight of 0, so a NaN there would reach its output.
        self.needs_finite_padding = True
        self._buffers: dict[Hashable, Tensor] = {}
        self.views: dict[Hashable, Any] = {}  # a kernel's own references to the buffers, dropped when those move
        self.recurrent = RecurrentStates(num_slots, max_pass_tokens)

    @property
    def num_bytes(self) -> int:
        """The size of all that is stored for each token, which leaves out the recurrent states."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def prepare(self, num_slots: int, capacity: int, max_pass_tokens: int = 1) -> None:
        """Makes room for a new set of sequences. The contents are lost, but the memory is kept if it is enough."""
        if num_slots > self.num_slots or capacity > self.capacity or max_pass_tokens > self.recurrent.max_pass_tokens:
            self.release()
            self.num_slots = num_slots
            self.capacity = round_capacity(capacity)
            self.recurrent = RecurrentStates(num_slots, max_pass_tokens)

    def grow(self, capacity: int) -> None:
        """Raises the capacity of every slot to at least `capacity`, and keeps the contents."""
        if capacity <= self.capacity:
            return

        old_capacity = self.capacity
        self.capacity = round_capacity(capacity)
        self.version += 1
        self.views = {}
        for name, old in self._buffers.items():
            grown = self._allocate(num_heads=old.shape[1], size=old.shape[3], dtype=old.dtype)
            grown[:, :, :old_capacity] = old
            self._buffers[name] = grown

    def release(self) -> None:
        """Frees all the memory."""
        self._buffers = {}
        self.views = {}
        self.recurrent = RecurrentStates(num_slots=0, max_pass_tokens=1)
        self.num_slots = 0
        self.capacity = 0
        self.version += 1

    def clear(self, slots: Tensor, start: int) -> None:
        """Removes what an earlier sequence left in these slots from entry `start` on, if a layer could read it."""
        self.recurrent.restart(slots, start)
        if self.needs_finite_padding:
            for buffer in self._buffers.values():
                buffer[:, :, start:].index_fill_(0, slots, 0)

    def share_prefix(self, length: int, num_slots: int) -> None:
        """Copies the first `length` entries of slot 0 to the other slots below `num_slots`."""
        self.recurrent.keep_prefix(length)
        for buffer in self._buffers.values():
            buffer[1:num_slots, :, :length] = buffer[:1, :, :length]

    def move(self, slots: Tensor, old_entries: Tensor, new_entries: Tensor) -> None:
        """Copies entries [batch, count] within `slots` [batch], in every layer."""
        head_counts = {buffer.shape[1] for buffer in self._buffers.values()}
        old_rows = {num_heads: self._rows(slots, old_entries, num_heads) for num_heads in head_counts}
        new_rows = {num_heads: self._rows(slots, new_entries, num_heads) for num_heads in head_counts}

        for buffer in self._buffers.values():
            num_heads = buffer.shape[1]
            vectors = buffer.flatten(0, 2)
            vectors.index_copy_(0, new_rows[num_heads], vectors.index_select(0, old_rows[num_heads]))

    def layer(self, index: int, num_heads: int, head_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns a layer's keys and values, for a kernel that writes them itself."""
        keys = self._buffer(("keys", index), num_heads, head_size, dtype)
        values = self._buffer(("values", index), num_heads, head_size, dtype)
        return keys, values

    def write_layer(self, index: int, step: Step, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores a pass's keys and values [batch, tokens, key heads, head size], and returns the layer's buffers."""
        return self._write(("keys", index), step, keys), self._write(("values", index), step, values)

    def write_tokens(self, step: Step, tokens: Tensor) -> None:
        """Stores a pass's token ids [batch, tokens]."""
        self._write(_TOKENS, step, tokens[:, :, None, None])

    def write_hidden_states(self, step: Step, hidden_states: HiddenStates) -> None:
        """Stores a pass's hidden states, each [batch, tokens, width]."""
        if not hidden_states:
            return

        rows = self._rows(step.layout.slots, step.entries)
        for layer_id, states in hidden_states.items():
            buffer = self._buffer(("hidden states", layer_id), num_heads=1, size=states.shape[2], dtype=states.dtype)
            buffer.flatten(0, 2).index_copy_(0, rows, states.flatten(0, 1))

    def read_tokens(self, slots: Tensor, entries: Tensor) -> Tensor:
        """Returns the token ids at `entries` [batch, count] of `slots` [batch]."""
        (tokens,) = self._read([_TOKENS], slots, entries)
        return tokens[..., 0]

    def read_hidden_states(self, slots: Tensor, entries: Tensor, layer_ids: Sequence[int]) -> HiddenStates:
        """Returns these layers' hidden states [batch, count, width] at `entries` [batch, count] of `slots` [batch]."""
        if not layer_ids:
            return {}
        names = [("hidden states", layer_id) for layer_id in layer_ids]
        return dict(zip(layer_ids, self._read(names, slots, entries), strict=True))

    def _write(self, name: Hashable, step: Step, new: Tensor) -> Tensor:
        buffer = self._buffer(name, num_heads=new.shape[2], size=new.shape[3], dtype=new.dtype)
        buffer[step.layout.slots[:, None], :, step.entries] = new
        return buffer

    def _read(self, names: Sequence[Hashable], slots: Tensor, entries: Tensor) -> list[Tensor]:
        # Only padding can lie past the capacity.
        rows = self._rows(slots, entries.clamp(max=self.capacity - 1)).view_as(entries)
        return [F.embedding(rows, self._buffers[name].flatten(0, 2)) for name in names]

    def _rows(self, slots: Tensor, entries: Tensor, num_heads: int = 1) -> Tensor:
        """Returns the flat indices of entries [batch, count] in a buffer that is viewed as one vector a row.

        On a CPU, copying whole rows takes half the time of indexing the buffer in three dimensions.
        """
        if num_heads == 1:
            return torch.add(entries, slots[:, None], alpha=self.capacity).flatten()
        heads = slots[:, None] * num_heads + torch.arange(num_heads, device=slots.device)
        return torch.add(entries[:, None], heads[..., None], alpha=self.capacity).flatten()

    def _buffer(self, name: Hashable, num_heads: int, size: int, dtype: torch.dtype) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self._allocate(num_heads, size, dtype)
        return self._buffers[name]

    def _allocate(self, num_heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros((self.num_slots, num_heads, self.capacity, size), dtype=dtype, device=self.device)

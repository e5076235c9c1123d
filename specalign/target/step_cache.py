"""Gives a transformers model's recurrent layers their states, through the methods that they call on a `Cache`."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from specalign.target.cache import SlotCache
from specalign.target.recurrent_states import CONVOLUTION, RECURRENT, StateName
from specalign.target.step import Step


class StepCache(Cache):
    """Reads and writes the `RecurrentStates` of one pass over a `SlotCache`. A subclass handles keys and values."""

    # Set for a model whose parallel scan always starts from zero, as Mamba-1's does, and so cannot continue a sequence.
    avoids_scan = False

    @abstractmethod
    def current_pass(self) -> tuple[SlotCache, Step]:
        """Returns the pass that is running."""

    def is_recording_past(self, layer_idx: int) -> bool:
        # A layer that is not recording updates its states in place, and here it holds only copies.
        return True

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return True  # a new sequence has states of zero

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        cache, step = self.current_pass()
        # A layer runs this many tokens one at a time, and scans the others. It returns the last state in any case.
        num_stepped = step.entries.shape[1] if self.avoids_scan else cache.recurrent.num_kept(step)
        return num_stepped if num_stepped > 1 else 0

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        cache, step = self.current_pass()
        return cache.recurrent.read(StateName(RECURRENT, layer_idx, state_idx), step)

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        cache, step = self.current_pass()
        states = [recurrent_states] if isinstance(recurrent_states, Tensor) else recurrent_states
        num_kept = cache.recurrent.num_kept(step)
        if len(states) < num_kept:
            raise ValueError("its recurrent layers do not give their state after each token of a pass")

        cache.recurrent.write(StateName(RECURRENT, layer_idx, state_idx), step, torch.stack(states[-num_kept:], dim=1))
        return states[-1]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        cache, step = self.current_pass()
        return cache.recurrent.read(StateName(CONVOLUTION, layer_idx, state_idx), step)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        """Takes a convolution's new inputs [batch, channels, tokens], and returns them after the earlier ones."""
        cache, step = self.current_pass()
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            if conv_kernel_size is None:
                raise ValueError("its convolutions do not tell the cache their width")
            earlier = conv_states.new_zeros(*conv_states.shape[:2], conv_kernel_size)
        inputs = torch.cat([earlier, conv_states], dim=-1)

        # A convolution's state after a token is the window of inputs that ends there.
        windows = inputs.unfold(-1, earlier.shape[-1], 1)[:, :, -cache.recurrent.num_kept(step) :]
        cache.recurrent.write(StateName(CONVOLUTION, layer_idx, state_idx), step, windows.transpose(1, 2))
        return inputs

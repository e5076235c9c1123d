"""Defines where a training batch gets the target's hidden states: from the model, or from the store on disk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from specalign.data.example import Example
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.layout import BatchLayout, lay_out
from specalign.target import probes
from specalign.target.hidden_states import HiddenStates
from specalign.target.model_output import NO_POSITIONS
from specalign.target.runner import ModelRunner


class HiddenStateSource(ABC):
    """Gives a batch the target's hidden states, so that the trainer never runs the target's layers itself."""

    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        """Returns the states [rows, columns, width] of each layer, on `device` and in `dtype`."""

    @abstractmethod
    def require_packing(self) -> None:
        """Raises `UserError` if examples that share a row would attend to each other."""

    @abstractmethod
    def independent_passes(self) -> AbstractContextManager[None]:
        """Returns a context in which each rank may read a different number of batches."""

    def without_store(self) -> "HiddenStateSource":
        """Returns a source for text that is not the corpus's. The store finds states by row id, and not by text."""
        return self


class ModelHiddenStates(HiddenStateSource):
    """Computes the states with a forward pass of the target, in this process."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.device = runner.device
        self.dtype = runner.placement.dtype

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        output = self._runner(
            layout.input_ids, aux_layer_ids=layer_ids, logits_at=NO_POSITIONS, positions=layout.positions
        )
        return output.hidden_states

    def require_packing(self) -> None:
        probes.require_packing(self._runner)

    def independent_passes(self) -> AbstractContextManager[None]:
        return self._runner.independent_passes()


class StoredHiddenStates(HiddenStateSource):
    """Reads the states that `generate` stored. A batch with an example that is not stored goes to `fallback`."""

    def __init__(self, store: HiddenStateStore, fallback: HiddenStateSource) -> None:
        self._store = store
        self._fallback = fallback
        self.device = fallback.device
        self.dtype = fallback.dtype

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        if not all(self._store.has(example.row_id, layer_ids) for example in layout.examples):
            return self._fallback.read(layout, layer_ids)
        return {layer_id: self._read_layer(layout, layer_id) for layer_id in layer_ids}

    def _read_layer(self, layout: BatchLayout, layer_id: int) -> Tensor:
        def stored_states(example: Example) -> Tensor:
            return self._store.read(example.row_id, layer_id)[: len(example.input_ids) - 1]

        return lay_out(layout.rows, stored_states).to(self.device, self.dtype)

    def require_packing(self) -> None:
        self._fallback.require_packing()

    def independent_passes(self) -> AbstractContextManager[None]:
        return self._fallback.independent_passes()

    def without_store(self) -> HiddenStateSource:
        return self._fallback

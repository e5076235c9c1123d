"""Defines where a training batch gets the target's hidden states. `engines/vllm/` adds vLLM as a source."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
import torch

from specalign.data.example import Example
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.layout import BatchLayout, Rows, RowsKey, examples_in, lay_out, rows_key
from specalign.data.prefetch import Prefetcher
from specalign.target import probes
from specalign.target.hidden_states import HiddenStates
from specalign.target.model_output import NO_POSITIONS
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.utils.tensors import to_device

_NUM_STORE_THREADS = 4  # reading and checksumming both release the GIL


class HiddenStateSource(ABC):
    """Gives a batch the target's hidden states, so that the trainer never runs the target's layers itself."""

    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        """Returns the states [rows, columns, width] of each layer, on `device` and in `dtype`."""

    def prefetch(self, rows: Rows, layer_ids: Sequence[int]) -> None:  # noqa: B027  (optional)
        """Announces one later `read` of these rows and layers, which the source may start on in the background."""

    def wait(self, rows: Rows, layer_ids: Sequence[int]) -> None:  # noqa: B027  (optional)
        """Waits for what `prefetch` has asked of a server, and raises `UserError` if that has failed."""

    def require_packing(self) -> None:  # noqa: B027  (optional)
        """Raises `UserError` if examples that share a row would attend to each other."""

    def independent_passes(self) -> AbstractContextManager[None]:
        """Returns a context in which each rank may read a different number of batches."""
        return nullcontext()

    def without_store(self) -> "HiddenStateSource":
        """Returns a source for text that is not the corpus's. The store finds states by row id."""
        return self

    def close(self) -> None:  # noqa: B027  (optional)
        """Drops whatever was prefetched and not read."""


class ModelHiddenStates(HiddenStateSource):
    """Computes the states with a forward pass of the target, in this process."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.device = runner.device
        self.dtype = runner.placement.dtype

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        if self._runner.is_recurrent and layout.positions is not None:
            return self._read_unpacked(layout, layer_ids)

        output = self._runner(
            layout.input_ids, aux_layer_ids=layer_ids, logits_at=NO_POSITIONS, positions=layout.positions
        )
        return output.hidden_states

    def require_packing(self) -> None:
        if not self._runner.is_recurrent:
            probes.require_packing(self._runner)

    def independent_passes(self) -> AbstractContextManager[None]:
        return self._runner.independent_passes()

    def _read_unpacked(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        """Gives each example a row, since a recurrent state would run on from one example of a row into the next.

        No pass has more padded tokens than the packed batch.
        """
        examples = layout.examples
        lengths = np.array([example.num_inputs for example in examples])
        longest_first = np.argsort(-lengths, kind="stable")

        hidden_states: HiddenStates = {}
        start = 0
        while start < len(examples):
            end = start + layout.input_ids.numel() // lengths[longest_first[start]]
            is_wanted = np.isin(np.arange(len(examples)), longest_first[start:end])
            rows = [[example] for example in itertools.compress(examples, is_wanted)]
            _fill_in(hidden_states, layout, is_wanted, lay_out(rows, self.device), self, layer_ids)
            start = end
        return hidden_states


class UnloadedModelHiddenStates(HiddenStateSource):
    """Loads the target at the first read, if there is one. The target must not be sharded."""

    def __init__(self, load: Callable[[], ModelRunner], placement: Placement) -> None:
        self._load = load
        self._is_packed = False
        self.device = placement.device
        self.dtype = placement.dtype

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        return self._loaded.read(layout, layer_ids)

    def require_packing(self) -> None:
        self._is_packed = True

    @cached_property
    def _loaded(self) -> ModelHiddenStates:
        # Loading must not change the random numbers of the step that it interrupts.
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            source = ModelHiddenStates(self._load())
        if self._is_packed:
            source.require_packing()
        return source


class _WrappingSource(HiddenStateSource):
    """Passes everything but reading on to an inner source."""

    def __init__(self, inner: HiddenStateSource) -> None:
        self._inner = inner
        self.device = inner.device
        self.dtype = inner.dtype

    def require_packing(self) -> None:
        self._inner.require_packing()

    def independent_passes(self) -> AbstractContextManager[None]:
        return self._inner.independent_passes()

    def without_store(self) -> HiddenStateSource:
        return self._inner.without_store()

    def close(self) -> None:
        self._inner.close()


class StoredHiddenStates(_WrappingSource):
    """Reads the states that `generate` stored. Only the examples that are missing or damaged go to `fallback`."""

    def __init__(self, store: HiddenStateStore, fallback: HiddenStateSource) -> None:
        super().__init__(fallback)
        self._store = store
        self._prefetcher = Prefetcher(self._read_example, self.device, self.dtype, _NUM_STORE_THREADS)

    def prefetch(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        is_listed = self._is_listed(rows, layer_ids)
        if is_listed.any():
            self._prefetcher.start(rows, layer_ids)
        if not is_listed.all():
            self._inner.prefetch(_select(rows, ~is_listed), layer_ids)

    def wait(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        self._inner.wait(_select(rows, ~self._is_listed(rows, layer_ids)), layer_ids)

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        is_listed = self._is_listed(layout.rows, layer_ids)
        if not is_listed.any():
            return self._inner.read(layout, layer_ids)

        hidden_states, was_found = self._prefetcher.take(layout.rows, layer_ids)
        # The unlisted examples are a batch of their own, because that is how they were prefetched.
        for is_wanted in (~is_listed, is_listed & ~was_found):
            if is_wanted.any():
                part = lay_out(_select(layout.rows, is_wanted), self.device)
                _fill_in(hidden_states, layout, is_wanted, part, self._inner, layer_ids)
        return hidden_states

    def close(self) -> None:
        self._prefetcher.close()
        super().close()

    def _is_listed(self, rows: Rows, layer_ids: Sequence[int]) -> np.ndarray:
        return self._store.has([example.row_id for example in examples_in(rows)], layer_ids)

    def _read_example(self, example: Example, layer_ids: Sequence[int]) -> HiddenStates | None:
        return self._store.read(example.row_id, example.input_ids[:-1], layer_ids)


class SharedHiddenStates(_WrappingSource):
    """Lets several trainers read one batch from one pass of the target.

    It always reads `layer_ids`, which has the layers of all of them. It keeps a batch's states until every `prefetch`
    of that batch has had its `read`.
    """

    def __init__(self, source: HiddenStateSource, layer_ids: Sequence[int]) -> None:
        super().__init__(source)
        self._layer_ids = layer_ids
        self._num_awaited_reads: Counter[RowsKey] = Counter()
        self._kept: dict[RowsKey, HiddenStates] = {}

    def prefetch(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        key = rows_key(rows)
        if not self._num_awaited_reads[key]:
            self._inner.prefetch(rows, self._layer_ids)
        self._num_awaited_reads[key] += 1

    def wait(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        self._inner.wait(rows, self._layer_ids)

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        key = rows_key(layout.rows)
        hidden_states = self._kept.pop(key, None) or self._inner.read(layout, self._layer_ids)

        num_awaited = self._num_awaited_reads.pop(key, 0) - 1
        if num_awaited > 0:
            self._num_awaited_reads[key] = num_awaited
            self._kept[key] = hidden_states
        return {layer_id: hidden_states[layer_id] for layer_id in layer_ids}


def _fill_in(
    hidden_states: HiddenStates,
    layout: BatchLayout,
    is_wanted: np.ndarray,
    part: BatchLayout,
    source: HiddenStateSource,
    layer_ids: Sequence[int],
) -> None:
    """Reads `part`, which lays out the wanted examples of `layout`, into their columns of `hidden_states`."""
    sources = to_device(part.columns.padded_indices, source.device)
    destinations = to_device(layout.columns.of_examples(is_wanted), source.device)

    for layer_id, computed in source.read(part, layer_ids).items():
        if layer_id not in hidden_states:
            hidden_states[layer_id] = computed.new_zeros(*layout.input_ids.shape, computed.shape[-1])
        states = hidden_states[layer_id].flatten(0, 1)
        states[destinations] = computed.flatten(0, 1)[sources].to(states.dtype)


def _select(rows: Rows, is_wanted: np.ndarray) -> Rows:
    """Keeps the wanted examples in their rows, and drops the rows that are left empty."""
    flags = iter(is_wanted)
    selected = [[example for example in row if next(flags)] for row in rows]
    return [row for row in selected if row]

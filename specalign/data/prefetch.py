"""Fetches the hidden states of coming batches on background threads, while the present training step runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specalign.data.example import Example
from specalign.data.layout import Rows, RowsKey, examples_in, rows_key
from specalign.target.hidden_states import HiddenStates

FetchExample = Callable[[Example, Sequence[int]], HiddenStates | None]
"""Returns an example's states [tokens, width] at these layers on the CPU, or None if it has none."""


class FetchedBatch(NamedTuple):
    hidden_states: HiddenStates  # [rows, columns, width]; zero for an example that was not found, and empty if none was
    was_found: NDArray  # [examples]


class Prefetcher:
    """Fetches each example of a batch on a thread of its own, and joins them in pinned memory on another."""

    def __init__(self, fetch: FetchExample, device: torch.device, dtype: torch.dtype, num_threads: int) -> None:
        self._fetch = fetch
        self._device = device
        self._dtype = dtype
        self._fetching = ThreadPoolExecutor(num_threads)
        self._joining = ThreadPoolExecutor(1)
        self._started: dict[tuple[RowsKey, tuple[int, ...]], Future[FetchedBatch]] = {}

    def start(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        key = (rows_key(rows), tuple(layer_ids))
        if key not in self._started:
            fetches = [self._fetching.submit(self._fetch, example, layer_ids) for example in examples_in(rows)]
            self._started[key] = self._joining.submit(self._join, rows, fetches)

    def wait(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        """Waits for a batch if it has been started, and raises any error of its fetches."""
        if started := self._started.get((rows_key(rows), tuple(layer_ids))):
            started.result()

    def take(self, rows: Rows, layer_ids: Sequence[int]) -> FetchedBatch:
        """Starts a batch if need be, waits for it, and returns it on the device. A fetch's error is raised here."""
        self.start(rows, layer_ids)
        on_host, was_found = self._started.pop((rows_key(rows), tuple(layer_ids))).result()
        on_device = {layer_id: states.to(self._device, non_blocking=True) for layer_id, states in on_host.items()}
        return FetchedBatch(on_device, was_found)

    def close(self) -> None:
        self._fetching.shutdown(wait=False, cancel_futures=True)
        self._joining.shutdown(wait=False, cancel_futures=True)
        self._started.clear()

    def _join(self, rows: Rows, fetches: list[Future[HiddenStates | None]]) -> FetchedBatch:
        num_columns = max(sum(example.num_inputs for example in row) for row in rows)
        fetched = [fetch.result() for fetch in fetches]

        rectangles: HiddenStates = {}
        remaining = iter(fetched)
        for row_index, row in enumerate(rows):
            start = 0
            for example in row:
                end = start + example.num_inputs
                for layer_id, states in (next(remaining) or {}).items():
                    if layer_id not in rectangles:
                        rectangles[layer_id] = self._zeros(len(rows), num_columns, states.shape[-1])
                    _as_bytes(rectangles[layer_id])[row_index, start:end] = _as_bytes(states.to(self._dtype))
                start = end
        return FetchedBatch(rectangles, np.array([states is not None for states in fetched]))

    def _zeros(self, *shape: int) -> Tensor:
        is_cuda = self._device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self._device)  # a new thread would pin through GPU 0, and take memory there
        tensor = torch.empty(shape, dtype=self._dtype, pin_memory=is_cuda)
        _as_bytes(tensor).fill(0)
        return tensor


def _as_bytes(tensor: Tensor) -> NDArray:
    """Lets NumPy do the copying. PyTorch would start a second team of OpenMP threads, which slows the step's own."""
    return tensor.view(torch.uint8).numpy()

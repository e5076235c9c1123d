"""Rows that stay on disk until they are asked for."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from specalign.data.example import Example
from specalign.utils.errors import require

log = logging.getLogger(__name__)


class ExampleTable(Sequence[Example]):
    """Some rows of a memory-mapped Arrow file, each cut to `max_length`. It holds one number a row."""

    def __init__(self, batches: list[pa.RecordBatch], places: NDArray, split: str, max_length: int = 1 << 30) -> None:
        self._batches, self._places, self.split, self.max_length = batches, places, split, max_length
        self._starts = np.cumsum([0, *map(len, batches)])

    @classmethod
    def of_split(cls, batches: list[pa.RecordBatch], split: str) -> "ExampleTable":
        chosen = [batch["split"].to_numpy(zero_copy_only=False) == split for batch in batches]
        return cls(batches, np.flatnonzero(np.concatenate(chosen)), split)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ExampleTable(self._batches, self._places[index], self.split, self.max_length)
        place = self._places[index]
        batch = np.searchsorted(self._starts, place, side="right") - 1
        (record,) = self._batches[batch].slice(place - self._starts[batch], 1).to_pylist()
        return Example(**record).truncated(self.max_length)

    def usable(self, max_length: int) -> "ExampleTable":
        """The rows cut to `max_length`, less those left with no answer."""
        max_length = min(max_length, self.max_length)
        kept = self._places[ExampleTable(self._batches, self._places, self.split, max_length).num_labels() > 0]
        require(
            len(kept), f"No {self.split} row has an answer token within {max_length} tokens. Raise train.max_length."
        )
        if dropped := len(self) - len(kept):
            log.warning("%d %s row(s) are dropped: the prompt fills %d tokens.", dropped, self.split, max_length)
        return ExampleTable(self._batches, kept, self.split, max_length)

    def row_ids(self) -> NDArray:
        return np.concatenate([batch["row_id"].to_numpy()[rows] for batch, rows in self._parts()])

    def longest(self) -> int:
        lengths = (np.diff(batch["input_ids"].offsets.to_numpy())[rows].max() for batch, rows in self._parts())
        return min(int(max(lengths)), self.max_length)

    def num_labels(self) -> NDArray:
        """For each row, how many of its tokens the target wrote."""
        counts = [np.bincount(self._labels(batch)[1], minlength=len(batch))[rows] for batch, rows in self._parts()]
        return np.concatenate(counts)

    def answer_tokens(self) -> Iterator[NDArray]:
        """Those tokens, a few hundred rows at a time."""
        for batch, rows in self._parts():
            places, owners = self._labels(batch)
            yield batch["input_ids"].flatten().to_numpy()[places[np.isin(owners, rows)]]

    def _labels(self, batch: pa.RecordBatch) -> tuple[NDArray, NDArray]:
        """Each label's place among the batch's tokens, and its row."""
        offsets = batch["loss_mask"].offsets.to_numpy()
        places = np.flatnonzero(batch["loss_mask"].flatten().to_numpy())
        owners = np.repeat(np.arange(len(batch)), np.diff(offsets))[places]
        kept = places - offsets[owners] < self.max_length
        return places[kept], owners[kept]

    def _parts(self) -> Iterator[tuple[pa.RecordBatch, NDArray]]:
        bounds = np.searchsorted(self._places, self._starts)
        for batch, start, first, end in zip(self._batches, self._starts, bounds, bounds[1:], strict=False):
            if first < end:
                yield batch, self._places[first:end] - start

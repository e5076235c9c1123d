"""Gives access to examples that stay on disk until they are asked for."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from specalign.data.example import Example
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_NO_LENGTH_LIMIT = 1 << 30


def read_record(batch: pa.RecordBatch, index: int) -> dict[str, Any]:
    """Returns one row of a record batch as Python values. Lists of tokens convert far faster through NumPy."""
    record = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        value = column[index]
        is_list = isinstance(value, pa.ListScalar) and value.is_valid
        record[name] = value.values.to_numpy().tolist() if is_list else value.as_py()
    return record


class _Labels(NamedTuple):
    """Locates the tokens that the target wrote, within one Arrow record batch."""

    token_indices: NDArray  # [labels]: into the concatenated tokens of the record batch
    example_indices: NDArray  # [labels]: into the examples of the record batch


class ExampleTable(Sequence[Example]):
    """Selects examples from a memory-mapped Arrow file, and truncates each to `max_length`.

    Only `indices` is held in memory: the index in the file of each selected example, in ascending order.
    """

    def __init__(
        self, batches: list[pa.RecordBatch], indices: NDArray, split: str, max_length: int = _NO_LENGTH_LIMIT
    ) -> None:
        self._batches = batches
        self._indices = indices
        self.split = split
        self.max_length = max_length
        # The index in the file at which each record batch starts, and then the total.
        self._batch_starts = np.cumsum([0, *map(len, batches)])

    @classmethod
    def of_split(cls, batches: list[pa.RecordBatch], split: str) -> "ExampleTable":
        """Selects every example of one split."""
        is_in_split = [batch["split"].to_numpy(zero_copy_only=False) == split for batch in batches]
        return cls(batches, np.flatnonzero(np.concatenate(is_in_split)), split)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._select(self._indices[index], self.max_length)

        file_index = self._indices[index]
        batch_index = np.searchsorted(self._batch_starts, file_index, side="right") - 1
        index_in_batch = file_index - self._batch_starts[batch_index]
        record = read_record(self._batches[batch_index], int(index_in_batch))
        return Example(**record).truncated(self.max_length)

    def usable(self, max_length: int, limit: str = "train.max_length") -> "ExampleTable":
        """Truncates the examples to `max_length`, and drops those that are left with no answer token.

        `limit` names where that length comes from, for the messages.
        """
        max_length = min(max_length, self.max_length)
        truncated = self._select(self._indices, max_length)
        kept_indices = self._indices[truncated.num_labels() > 0]
        require(
            len(kept_indices),
            f"No {self.split} row has an answer token within {max_length} tokens. The limit is {limit}.",
        )

        if num_dropped := len(self) - len(kept_indices):
            log.warning("%d %s row(s) are dropped: the prompt fills %d tokens.", num_dropped, self.split, max_length)
        kept = self._select(kept_indices, self.max_length)
        excess = kept.lengths() - max_length
        if num_cut := np.count_nonzero(excess > 0):
            log.warning(
                "%d of %d %s row(s) are cut to %d tokens, and lose %d answer tokens. The longest has %d; the limit is "
                "%s.",
                num_cut,
                len(kept),
                self.split,
                max_length,
                excess[excess > 0].sum(),
                kept.longest(),
                limit,
            )
        return self._select(kept_indices, max_length)

    def fraction(self, share: float) -> "ExampleTable":
        """Returns a random share of the examples, and at least one. A smaller share is a subset of a larger one."""
        if share >= 1:
            return self
        # NumPy keeps this generator's stream fixed between releases.
        shuffled = np.random.RandomState(0).permutation(self._indices)
        return self._select(np.sort(shuffled[: max(1, round(share * len(self)))]), self.max_length)

    def where(self, is_chosen: NDArray) -> "ExampleTable":
        return self._select(self._indices[is_chosen], self.max_length)

    def prompt_keys(self) -> list[str]:
        return [key for batch, selected in self._by_batch() for key in batch["prompt_key"].take(selected).to_pylist()]

    def row_ids(self) -> NDArray:
        return np.concatenate([batch["row_id"].to_numpy()[selected] for batch, selected in self._by_batch()])

    def lengths(self) -> NDArray:
        """Returns the number of tokens in each example."""
        by_batch = [np.diff(batch["input_ids"].offsets.to_numpy())[selected] for batch, selected in self._by_batch()]
        return np.concatenate(by_batch).clip(max=self.max_length)

    def longest(self) -> int:
        return int(self.lengths().max())

    def num_labels(self) -> NDArray:
        """Returns, for each example, how many of its tokens the target wrote."""
        counts_by_batch = []
        for batch, selected in self._by_batch():
            counts = np.bincount(self._find_labels(batch).example_indices, minlength=len(batch))
            counts_by_batch.append(counts[selected])
        return np.concatenate(counts_by_batch)

    def answer_tokens(self) -> Iterator[NDArray]:
        """Yields the ids of the tokens that the target wrote, for a few hundred examples at a time."""
        for batch, selected in self._by_batch():
            labels = self._find_labels(batch)
            is_selected = np.isin(labels.example_indices, selected)
            token_ids = batch["input_ids"].flatten().to_numpy()
            yield token_ids[labels.token_indices[is_selected]]

    def _select(self, indices: NDArray, max_length: int) -> "ExampleTable":
        return ExampleTable(self._batches, indices, self.split, max_length)

    def _find_labels(self, batch: pa.RecordBatch) -> _Labels:
        """Finds the labels within `max_length` in all examples of a record batch, selected or not."""
        example_starts = batch["loss_mask"].offsets.to_numpy()
        example_of_token = np.repeat(np.arange(len(batch)), np.diff(example_starts))

        token_indices = np.flatnonzero(batch["loss_mask"].flatten().to_numpy())
        example_indices = example_of_token[token_indices]
        is_within_length = token_indices - example_starts[example_indices] < self.max_length
        return _Labels(token_indices[is_within_length], example_indices[is_within_length])

    def _by_batch(self) -> Iterator[tuple[pa.RecordBatch, NDArray]]:
        """Yields each record batch that has selected examples, with their indices within it."""
        bounds = np.searchsorted(self._indices, self._batch_starts)
        for batch_index, batch in enumerate(self._batches):
            file_indices = self._indices[bounds[batch_index] : bounds[batch_index + 1]]
            if len(file_indices):
                yield batch, file_indices - self._batch_starts[batch_index]

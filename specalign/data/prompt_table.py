"""Holds tokenised prompts as Arrow record batches, which may be memory-mapped, and reads one when it is asked for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from specalign.data.prompts import Prompt
from specalign.data.table import read_record
from specalign.utils.iterables import batched

PROMPT_SCHEMA = pa.schema(
    [
        ("row_id", pa.int64()),
        ("category", pa.string()),
        ("token_ids", pa.list_(pa.int32())),
        ("key", pa.string()),
        ("first_turn_key", pa.string()),
        ("answer_ids", pa.list_(pa.int32())),
        ("place", pa.string()),
    ]
)

_PROMPTS_PER_RECORD_BATCH = 256


def to_record_batches(prompts: Iterable[Prompt]) -> Iterator[pa.RecordBatch]:
    for batch in batched(prompts, _PROMPTS_PER_RECORD_BATCH):
        yield pa.RecordBatch.from_pylist([vars(prompt) for prompt in batch], PROMPT_SCHEMA)


def key_numbers(keys: Iterable[str]) -> NDArray:
    """Turns keys, which are 16 hexadecimal digits, into numbers that sort in the same order."""
    return np.array([int(key, 16) for key in keys], np.uint64)


class PromptTable(Sequence[Prompt]):
    """Selects prompts from the batches that `to_record_batches` made. Only their indices are held in memory.

    A slice, a mask or an array of indices selects a smaller table. Each method returns one value for each prompt.
    """

    def __init__(
        self, batches: list[pa.RecordBatch], indices: NDArray | None = None, row_ids: NDArray | None = None
    ) -> None:
        self._batches = batches
        self._indices = np.arange(sum(map(len, batches))) if indices is None else indices
        self._row_ids = row_ids  # if set, these replace the stored ones

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            row_ids = None if self._row_ids is None else self._row_ids[index]
            return PromptTable(self._batches, self._indices[index], row_ids)

        batch_index, index_in_batch = divmod(int(self._indices[index]), _PROMPTS_PER_RECORD_BATCH)
        record = read_record(self._batches[batch_index], index_in_batch)
        if self._row_ids is not None:
            record["row_id"] = int(self._row_ids[index])
        return Prompt(**record)

    def numbered_from(self, first_row_id: int) -> "PromptTable":
        """Returns the same prompts with consecutive row ids."""
        return PromptTable(self._batches, self._indices, np.arange(len(self)) + first_row_id)

    def row_ids(self) -> NDArray:
        if self._row_ids is not None:
            return self._row_ids
        return self._selected(batch["row_id"].to_numpy() for batch in self._batches)

    def keys(self) -> NDArray:
        return self._selected(key_numbers(batch["key"].to_pylist()) for batch in self._batches)

    def first_turn_keys(self) -> NDArray:
        return self._selected(key_numbers(batch["first_turn_key"].to_pylist()) for batch in self._batches)

    def prompt_lengths(self) -> NDArray:
        return self._lengths("token_ids")

    def kept_answer_lengths(self) -> NDArray:
        """Returns 0 for a prompt that the target is to answer."""
        return self._lengths("answer_ids")

    def _lengths(self, column: str) -> NDArray:
        return self._selected(np.diff(batch[column].offsets.to_numpy()).astype(np.int64) for batch in self._batches)

    def _selected(self, values_by_batch: Iterable[NDArray]) -> NDArray:
        return np.concatenate(list(values_by_batch))[self._indices]

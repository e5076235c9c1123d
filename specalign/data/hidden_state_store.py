"""Stores the target's hidden states from generation, for as many examples as fit a disk budget.

Each writing process appends records to a large `.data` file, and an entry for each record to the `.index` file beside
it. A record holds one example's states at one layer, and then the tokens that they were computed from.

A record is used only if its checksum and its tokens match. So any part of the store can be damaged or deleted, and
training recomputes what is missing.
"""

import logging
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specalign.target.hidden_states import HiddenStates

log = logging.getLogger(__name__)

_PREFIX = "states-v2-"  # has the format version
_MAX_FILE_BYTES = 16 << 30
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # an entry stores the index
_TOKEN = np.dtype("<i4")
_ENTRY = np.dtype(
    [
        ("row_id", "<i8"),
        ("layer_id", "<i2"),
        ("dtype", "<u2"),
        ("num_tokens", "<u4"),
        ("width", "<u4"),
        ("offset", "<u8"),
        ("checksum", "<u4"),  # the CRC-32 of the fields before it, and then of the record
    ]
)
_LAYER_BITS = 16  # a lookup key has the row id above this many bits, and the layer id below


def record_bytes(num_tokens: Any, width: int, dtype: torch.dtype) -> Any:
    """Returns the disk space that one example's states take at one layer. `num_tokens` may be an array."""
    return num_tokens * (width * dtype.itemsize + _TOKEN.itemsize) + _ENTRY.itemsize


class HiddenStateWriter:
    """Appends examples to files of its own in `folder`, which it creates with the first example."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A file of version 1 does not say which answer it belongs to, so its example is stored again.
        self._earlier = HiddenStateStore(folder, reads_version_1=False)
        self._data_path: Path | None = None

    def append(self, row_id: int, input_ids: Sequence[int], hidden_states: HiddenStates) -> None:
        """Stores the states [tokens, width] of `input_ids`, unless an interrupted command already has."""
        if not hidden_states or self._earlier.read(row_id, input_ids, list(hidden_states)):
            return

        data_path = self._file_with_room()
        token_bytes = np.array(input_ids, _TOKEN).tobytes()
        entries = []
        with data_path.open("ab") as file:
            for layer_id, states in hidden_states.items():
                states = states[: len(input_ids)].cpu().contiguous()
                record = states.view(torch.uint8).numpy().tobytes() + token_bytes
                entry = np.array((row_id, layer_id, _DTYPES.index(states.dtype), *states.shape, file.tell(), 0), _ENTRY)
                entry["checksum"] = _checksum(entry, record)
                entries.append(entry.tobytes())
                file.write(record)

        with data_path.with_suffix(".index").open("ab") as file:
            file.writelines(entries)

    def _file_with_room(self) -> Path:
        if self._data_path is None or self._data_path.stat().st_size >= _MAX_FILE_BYTES:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Sorting the names puts a later answer to a prompt after an earlier one.
            self._data_path = self._folder / f"{_PREFIX}{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.data"
        return self._data_path


class HiddenStateStore:
    """Reads the states that `folder` held when it was opened, from any thread. With no folder, the store is empty."""

    def __init__(self, folder: Path | None = None, reads_version_1: bool = True) -> None:
        index_paths = sorted(folder.glob(f"{_PREFIX}*.index")) if folder else []
        self._data_paths = [path.with_suffix(".data") for path in index_paths]
        self._version_1 = _Version1Files(folder if reads_version_1 else None)
        self._reported_paths: set[Path] = set()

        entries_by_file = [self._read_index(path) for path in index_paths]
        self._entries = np.concatenate([np.empty(0, _ENTRY), *entries_by_file])
        self._file_ends = np.cumsum([len(entries) for entries in entries_by_file])

        keys = _lookup_keys(self._entries["row_id"], self._entries["layer_id"])
        self._order = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[self._order]

    def has(self, row_ids: Any, layer_ids: Sequence[int]) -> NDArray:
        """Returns, for each row id, whether all these layers are listed. Only `read` finds damage in a record."""
        keys = _lookup_keys(np.asarray(row_ids)[:, None], np.asarray(layer_ids))
        return ((self._find(keys) >= 0) | self._version_1.has(keys)).all(-1)

    def read(self, row_id: int, input_ids: Sequence[int], layer_ids: Sequence[int]) -> HiddenStates | None:
        """Returns the states [tokens, width] of `input_ids` on the CPU, or None if any is missing or damaged.

        `input_ids` may be just the start of what was stored.
        """
        hidden_states = {}
        for layer_id in layer_ids:
            position = int(self._find(_lookup_keys(np.asarray(row_id), np.asarray(layer_id))))
            if position >= 0:
                states = self._read_record(self._order[position], input_ids)
            else:
                states = self._version_1.read(row_id, layer_id)
            if states is None:
                return None
            hidden_states[layer_id] = states[: len(input_ids)]
        return hidden_states

    def _find(self, keys: NDArray) -> NDArray:
        """Returns the position of each key's latest entry in `_sorted_keys`, or -1."""
        after = np.searchsorted(self._sorted_keys, keys, side="right")
        return np.where(after > np.searchsorted(self._sorted_keys, keys), after - 1, -1)

    def _read_index(self, path: Path) -> NDArray:
        """Returns the entries whose records lie within the data file."""
        try:
            # A killed writer may have left part of an entry.
            entries = np.fromfile(path, _ENTRY, count=path.stat().st_size // _ENTRY.itemsize)
            data_bytes = path.with_suffix(".data").stat().st_size
        except OSError:
            self._report_damage(path)
            return np.empty(0, _ENTRY)

        item_sizes = np.array([dtype.itemsize for dtype in _DTYPES], np.float64).take(entries["dtype"], mode="clip")
        ends = entries["offset"] + entries["num_tokens"] * (entries["width"] * item_sizes + _TOKEN.itemsize)
        is_valid = (entries["dtype"] < len(_DTYPES)) & (ends <= data_bytes)
        if not is_valid.all():
            self._report_damage(path.with_suffix(".data"))
        return entries[is_valid]

    def _read_record(self, index: int, input_ids: Sequence[int]) -> Tensor | None:
        entry = self._entries[index]
        path = self._data_paths[np.searchsorted(self._file_ends, index, side="right")]
        dtype = _DTYPES[entry["dtype"]]
        num_tokens = int(entry["num_tokens"])
        state_bytes = num_tokens * int(entry["width"]) * dtype.itemsize

        record = bytearray(state_bytes + num_tokens * _TOKEN.itemsize)
        with suppress(OSError), path.open("rb") as file:  # a failed read fails the checksum
            file.seek(int(entry["offset"]))
            file.readinto(record)
        if _checksum(entry, record) != entry["checksum"]:
            self._report_damage(path)
            return None

        stored_ids = np.frombuffer(record, _TOKEN, offset=state_bytes)
        if not np.array_equal(stored_ids[: len(input_ids)], input_ids):
            return None
        return torch.frombuffer(record, dtype=dtype, count=state_bytes // dtype.itemsize).view(num_tokens, -1)

    def _report_damage(self, path: Path) -> None:
        if path not in self._reported_paths:
            self._reported_paths.add(path)
            _warn_of_damage(path)


class _Version1Files:
    """Reads format version 1: a safetensors file for each example, with tensors named ROW/LAYER and no checksums."""

    def __init__(self, folder: Path | None) -> None:
        self._path_by_key: dict[int, Path] = {}
        for path in folder.glob("from-*.safetensors") if folder else ():
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys() if file.metadata() == {"format_version": "1"} else ()
            except (OSError, SafetensorError):
                _warn_of_damage(path)
                continue
            for name in names:
                row_id, layer_id = np.array(name.split("/"), np.int64)
                self._path_by_key[int(_lookup_keys(row_id, layer_id))] = path

    def has(self, keys: NDArray) -> NDArray:
        is_listed = [key in self._path_by_key for key in keys.flat] if self._path_by_key else False
        return np.resize(is_listed, keys.shape)

    def read(self, row_id: int, layer_id: int) -> Tensor | None:
        path = self._path_by_key.get(int(_lookup_keys(np.asarray(row_id), np.asarray(layer_id))))
        if path is None:
            return None
        try:
            with safe_open(path, "pt") as file:
                return file.get_tensor(f"{row_id}/{layer_id}")
        except (OSError, SafetensorError):
            _warn_of_damage(path)
            return None


def _lookup_keys(row_ids: NDArray, layer_ids: NDArray) -> NDArray:
    return (row_ids.astype(np.int64) << _LAYER_BITS) + layer_ids


def _checksum(entry: NDArray, record: bytes | bytearray) -> int:
    other_fields = entry.tobytes()[: -_ENTRY["checksum"].itemsize]
    return zlib.crc32(record, zlib.crc32(other_fields))


def _warn_of_damage(path: Path) -> None:
    log.warning("%s is damaged; the hidden states that it has lost will be recomputed.", path)

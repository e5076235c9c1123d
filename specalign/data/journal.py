"""Records each answer as soon as it is finished, so that generation can resume."""

import array
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specalign.utils.errors import UserError

_LINE_START = re.compile(rb"\[(\d+),\[")  # the group is the row id


class JournalEntry(NamedTuple):
    """Holds one finished answer. It is stored as a JSON list, in the order of these fields."""

    row_id: int
    prompt_ids: list[int]
    answer_ids: list[int]
    finish_reason: str


class Journal:
    """Keeps entries in a folder of JSON Lines files.

    Each process appends to a new file, so nothing is ever appended to a line that a killed process left half-written.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._append_path = folder / f"{uuid.uuid4().hex}.jsonl"

    def append(self, entries: Iterable[JournalEntry]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._append_path.open("a") as file:
            file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)

    def has_entries(self) -> bool:
        return any(path.stat().st_size for path in self._folder.glob("*.jsonl"))

    def row_ids(self) -> NDArray:
        """Returns the ids of the prompts that any process has answered, in ascending order."""
        return _locate_entries(self._paths())[:, 0]

    def entries(self) -> Iterator[JournalEntry]:
        """Yields one entry for each answered prompt, in the order of the data set."""
        paths = self._paths()
        for _, path_index, offset in _locate_entries(paths):
            with paths[path_index].open("rb") as file:
                file.seek(offset)
                yield _parse_entry(file.readline(), paths[path_index])

    def _paths(self) -> list[Path]:
        """Returns the files, oldest first."""
        return sorted(self._folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)


def _locate_entries(paths: list[Path]) -> NDArray:
    """Returns the row id, the index of the file and the byte offset of the latest entry for each row, as [rows, 3].

    A batch that was interrupted is answered again, and the stored hidden states belong to the later answers.
    """
    numbers = array.array("q")
    for path_index, path in enumerate(paths):
        with path.open("rb") as file:
            offset = 0
            for line in file:
                # The tokens are not parsed, so that a resume starts at once. A half-written line is no answer.
                start = _LINE_START.match(line)
                if start and line.rstrip().endswith(b'"]') and b"\0" not in line:
                    numbers.extend([int(start[1]), path_index, offset])
                offset += len(line)

    latest_first = np.array(numbers, np.int64).reshape(-1, 3)[::-1]
    _, first_indices = np.unique(latest_first[:, 0], return_index=True)
    return latest_first[first_indices]


def _parse_entry(line: bytes, path: Path) -> JournalEntry:
    try:
        return JournalEntry(*json.loads(line))
    except (ValueError, TypeError):
        start = line[:20].decode(errors="replace")
        raise UserError(f"{path} is damaged. Delete its line that starts with {start}, and run again.") from None

"""Records each answer as soon as it is finished, so that generation can resume."""

import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class JournalEntry(NamedTuple):
    """Holds one finished answer. It is stored as a JSON list, in the order of these fields."""

    row_id: int
    prompt_ids: list[int]
    answer_ids: list[int]
    finish_reason: str


class _Location(NamedTuple):
    """Says where an entry's line starts."""

    path: Path
    offset: int  # in bytes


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

    def row_ids(self) -> set[int]:
        """Returns the ids of the prompts that any process has answered."""
        return set(self._locate_entries())

    def entries(self) -> Iterator[JournalEntry]:
        """Yields one entry for each answered prompt, in the order of the data set."""
        locations = self._locate_entries()
        for row_id in sorted(locations):
            location = locations[row_id]
            with location.path.open("rb") as file:
                file.seek(location.offset)
                yield _parse_entry(file.readline())

    def _locate_entries(self) -> dict[int, _Location]:
        """Returns the location of the latest entry for each row id.

        A batch that was interrupted is answered again, and the stored hidden states belong to the later answers.
        """
        locations = {}
        oldest_first = sorted(self._folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        for path in oldest_first:
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    try:
                        locations[_parse_entry(line).row_id] = _Location(path, offset)
                    except (ValueError, TypeError):
                        pass  # the line is half-written, so its prompt counts as not answered
                    finally:
                        offset += len(line)
        return locations


def _parse_entry(line: bytes) -> JournalEntry:
    return JournalEntry(*json.loads(line))

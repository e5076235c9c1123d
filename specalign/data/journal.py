"""Answers as they are finished, so that generation can resume."""

import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class JournalEntry(NamedTuple):
    row_id: int
    prompt_ids: list[int]
    answer_ids: list[int]
    finish_reason: str


class Journal:
    """JSON Lines. Each process appends to a new file, so a line that a kill has torn is never continued."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, folder / f"{uuid.uuid4().hex}.jsonl"

    def append(self, entries: Iterable[JournalEntry]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._own.open("a") as file:
            file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)

    def has_entries(self) -> bool:
        return any(path.stat().st_size for path in self._folder.glob("*.jsonl"))

    def row_ids(self) -> set[int]:
        return set(self._places())

    def entries(self) -> Iterator[JournalEntry]:
        """Each row once, in the order of the source."""
        for _, (path, offset) in sorted(self._places().items()):
            with path.open("rb") as file:
                file.seek(offset)
                yield JournalEntry(*json.loads(file.readline()))

    def _places(self) -> dict[int, tuple[Path, int]]:
        places = {}
        # A batch that was cut short is answered again. The later copy counts, as its hidden states are the ones kept.
        for path in sorted(self._folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns):
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    try:
                        places[JournalEntry(*json.loads(line)).row_id] = path, offset
                    except (ValueError, TypeError):
                        pass  # torn: its row counts as not answered
                    finally:
                        offset += len(line)
        return places

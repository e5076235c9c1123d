"""What an unfinished stage has logged, so that its chart survives a pre-emption.

SLURM's SIGTERM also ends wandb's helper process, and whatever that had not yet written or sent is lost.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from specalign.utils.files import read_json, write_json


class Backlog:
    def __init__(self, folder: Path, name: str, work: str) -> None:
        self._note, self._steps = folder / f"{name}.json", folder / f"{name}.jsonl"
        if not self._note.exists() or read_json(self._note).get("work") != work:
            self.remove()
            write_json(self._note, {"work": work, "id": uuid.uuid4().hex[:12], "next_step": 0})
        note = read_json(self._note)
        self.run_id: str = note["id"]
        self.first_unconfirmed: int = note["next_step"]

    def add(self, step: int, scalars: dict[str, Any]) -> None:
        # The newline comes first, so that a torn line is never continued.
        with suppress(OSError), self._steps.open("a") as file:
            file.write("\n" + json.dumps([step, scalars]))

    def unconfirmed(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line in self._steps.read_text().splitlines() if self._steps.exists() else ():
            with suppress(ValueError):
                yield tuple(json.loads(line))

    def confirm(self, next_step: int) -> None:
        """wandb has every step before this one."""
        write_json(self._note, read_json(self._note) | {"next_step": next_step})
        self._steps.unlink(missing_ok=True)

    def remove(self) -> None:
        self._steps.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

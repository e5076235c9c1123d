"""Keeps a copy of the metrics that an unfinished stage has logged, so that its wandb chart survives a pre-emption.

SLURM's SIGTERM also ends wandb's service process, and whatever that had not yet written or sent is lost.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from specalign.utils.files import read_json, write_json

_RUN_ID_LENGTH = 12  # hexadecimal digits


class Backlog:
    """Stores a stage's wandb run id, and the steps that wandb may not have received.

    `work_digest` identifies what the stage computes. A backlog that was left by other work is discarded.
    """

    def __init__(self, folder: Path, name: str, work_digest: str) -> None:
        self._state_path = folder / f"{name}.json"
        self._steps_path = folder / f"{name}.jsonl"

        is_same_work = self._state_path.exists() and read_json(self._state_path).get("work") == work_digest
        if not is_same_work:
            self.remove()
            run_id = uuid.uuid4().hex[:_RUN_ID_LENGTH]
            write_json(self._state_path, {"work": work_digest, "id": run_id, "next_step": 0})

        state = read_json(self._state_path)
        self.run_id: str = state["id"]
        self.first_unconfirmed: int = state["next_step"]

    def add(self, step: int, scalars: dict[str, Any]) -> None:
        """Appends one step's metrics. A failure to write is ignored."""
        # The newline comes first, so that nothing is appended to a half-written line.
        with suppress(OSError), self._steps_path.open("a") as file:
            file.write("\n" + json.dumps([step, scalars]))

    def unconfirmed(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields the number and the metrics of each step that was added since the last `confirm`."""
        if not self._steps_path.exists():
            return
        for line in self._steps_path.read_text().splitlines():
            try:
                step, scalars = json.loads(line)
            except ValueError:
                continue  # blank or half-written
            yield step, scalars

    def confirm(self, next_step: int) -> None:
        """Records that wandb has every step before `next_step`, and drops the copies."""
        write_json(self._state_path, read_json(self._state_path) | {"next_step": next_step})
        self._steps_path.unlink(missing_ok=True)

    def remove(self) -> None:
        self._steps_path.unlink(missing_ok=True)
        self._state_path.unlink(missing_ok=True)

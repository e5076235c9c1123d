"""Keeps a budget's clock and its choices. It applies them to the config, prints them and stores them."""

import json
import logging
import time
from collections.abc import Mapping
from typing import Any

from specalign.config.command import Command
from specalign.data.readers.sources import find_local_files, is_gone
from specalign.planning.budget_file import BudgetState, Phase
from specalign.utils.digests import digest
from specalign.utils.durations import format_duration
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# Setting the first of each pair settles the second too.
_SETTLED_BY = (
    ("train.max_steps", ".epochs"),
    ("train.epochs", ".epochs"),
    ("train.learning_rate", ".learning_rate"),
    ("train.save_every", "train.num_checkpoints"),
    ("train.batch_size", "train.accumulation_steps"),
    ("data.max_rows", "data.synthetic_rows"),
)


class Choices:
    """Takes up the run's stored budget if this command resumes it, and otherwise begins a new one."""

    def __init__(self, run: Run, command: Command) -> None:
        self._run = run
        self._command = command
        config = run.config
        assert config.budget_seconds is not None

        fresh = BudgetState(
            seconds=config.budget_seconds,
            inputs=digest([config.stage, config.name, run.source.fingerprint]),
            prompt_bytes=run.process_group.on_main(lambda: _prompt_bytes(run)),
        )
        stored = run.process_group.on_main(lambda: BudgetState.read(run.folder))
        self.is_resumed = stored is not None and _resumes(stored, fresh)
        self.state = stored if stored and self.is_resumed else fresh
        self._spent_earlier = self.state.spent_seconds

        if self.is_resumed:
            log.info("budget: keeping the earlier choices: %s", _as_overrides(self._apply(self.state.choices)))

    def is_open(self, key: str) -> bool:
        """Returns whether the user has left this setting to the budget."""
        given = self._command.given_keys
        return key not in given and not any(first in given and key.endswith(second) for first, second in _SETTLED_BY)

    def choose(self, values: Mapping[str, Any], reason: str | None = None) -> None:
        """Sets those of the values that are open. With a `reason`, it prints those that change."""
        changed = {key for key, value in values.items() if value != self._run.config.get(key)}
        applied = self._apply(values)
        self.state.choices |= applied
        if reason and (shown := {key: value for key, value in applied.items() if key in changed}):
            log.info("budget: %s: %s", reason, _as_overrides(shown))

    def store(self, phase: Phase | None = None) -> None:
        self.state.phase = phase or self.state.phase
        self.state.spent_seconds = self.state.seconds - self.seconds_until(1.0)
        self._run.process_group.on_main(lambda: self.state.write(self._run.folder))

    def seconds_until(self, share: float) -> float:
        """Returns the time until this share of the budget is spent, by the clock of rank 0."""
        elapsed = self._run.process_group.on_main(lambda: time.time() - self._command.started)
        return share * self.state.seconds - self._spent_earlier - elapsed

    @property
    def left(self) -> str:
        return format_duration(max(0, self.seconds_until(1.0)))

    def _apply(self, values: Mapping[str, Any]) -> dict[str, Any]:
        applied = {key: value for key, value in values.items() if self.is_open(key)}
        for key, value in applied.items():
            self._run.config.set(key, value)
        return applied


def _resumes(stored: BudgetState, fresh: BudgetState) -> bool:
    has_new_prompts = fresh.prompt_bytes not in (None, stored.prompt_bytes)
    is_same = (stored.seconds, stored.inputs) == (fresh.seconds, fresh.inputs)
    return is_same and not (stored.phase == "finished" and has_new_prompts)


def _prompt_bytes(run: Run) -> int | None:
    data = run.config.data
    paths = [source.path for source in data.dataset_spec.sources if data.names_prompts and not is_gone(source.path)]
    return sum(file.stat().st_size for path in paths for file in find_local_files(path) or ()) or None


def _as_overrides(values: Mapping[str, Any]) -> str:
    texts = {key: json.dumps(value, separators=(",", ":")).replace('"', "") for key, value in values.items()}
    return " ".join(f"{key}={text}" for key, text in texts.items())

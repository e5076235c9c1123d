"""Provides `run`, which is the command line for a Python program."""

import itertools
import logging
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from specalign.cli.compose import compose_command
from specalign.cli.own_files import OwnFiles
from specalign.cli.sweeps import naming_override
from specalign.cli.terminal import ProgressBarSafeHandler
from specalign.config.schema import Config
from specalign.distributed.process_group import ProcessGroup
from specalign.evaluation.report.schema import read_report_json
from specalign.planning.plan_file import PLAN_FILE
from specalign.stages.pipeline import run_pipeline
from specalign.utils.command_line import escape_interpolation, quote_for_hydra
from specalign.utils.errors import UserError, require
from specalign.utils.files import read_json
from specalign.utils.signals import Stopped

_FREE_MAPPING = "template_kwargs"


@dataclass(frozen=True)
class RunResult:
    """Holds what a command made. Its dicts have the keys of the JSON files."""

    run_dir: Path
    report: dict[str, Any] | None  # report.json, if the stage makes one
    plan: dict[str, Any] | None  # plan.json, after `stage=plan`

    @property
    def results(self) -> list[dict[str, Any]]:
        """The report's figures for each checkpoint and draft shape, with plain decoding first."""
        return self.report["results"] if self.report else []

    @property
    def recommendation(self) -> dict[str, Any] | None:
        return self.report["recommendation"] if self.report else None


def run(
    settings: Mapping[str, Any] | None = None,
    *,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    config_name: str | os.PathLike[str] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> RunResult:
    """Runs `python -m specalign` in this process, with `settings` by dotted key. A mistake raises `UserError`.

    sweep: the values to try for some keys, as with -m. Every combination runs, and the result is the last one's.
    config_name, config_dir: a YAML file of your own, and the folder with it and with your presets.
    """
    require(isinstance(settings or {}, Mapping), "run takes a mapping of settings, such as {'stage': 'plan'}.")
    own_files = OwnFiles.find(_to_text(config_dir), _to_text(config_name))
    overrides = _to_overrides(settings or {})

    sweep = sweep or {}
    for key, values in sweep.items():
        require(isinstance(values, list | tuple | range) and values, f"The sweep of {key} needs a list of values.")
    overrides += naming_override(sweep, overrides, own_files)
    jobs = [
        [*overrides, *_to_overrides(dict(zip(sweep, values, strict=True)))]
        for values in itertools.product(*sweep.values())
    ]

    process_group = ProcessGroup.join()
    with _showing_log(process_group.is_main):
        for job in jobs[1:]:
            compose_command(job, own_files)  # a mistake in a later job shows before the first one's work
        for job in jobs:
            command = compose_command(job, own_files)
            try:
                run_pipeline(command, process_group)
            except Stopped as stop:
                # Training has saved, and the program's own handler now gets the signal.
                signal.raise_signal(stop.signal)
                raise KeyboardInterrupt from None
    process_group.finish()
    return _read_result(command.config)


def _to_text(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.fspath(path)


def _to_overrides(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    overrides = []
    for key, value in settings.items():
        if isinstance(value, Mapping) and not key.endswith(_FREE_MAPPING):
            overrides += _to_overrides(value, f"{prefix}{key}.")
        else:
            overrides.append(f"{prefix}{key}={_to_hydra(value)}")
    return overrides


def _to_hydra(value: Any) -> str:
    """Writes a value in Hydra's override grammar. Text stays text, and is no interpolation."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return quote_for_hydra(escape_interpolation(os.fspath(value)))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_to_hydra(member)}" for key, member in value.items()) + "}"
    if isinstance(value, Sequence):
        return "[" + ",".join(map(_to_hydra, value)) + "]"
    raise UserError(f"A setting cannot be a {type(value).__name__}: {value!r:.60}")


@contextmanager
def _showing_log(is_main: bool) -> Iterator[None]:
    """Shows the log as the command line does, unless the program has set up logging itself."""
    logger = logging.getLogger("specalign")
    if logger.hasHandlers():
        yield
        return

    handler = ProgressBarSafeHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _read_result(config: Config) -> RunResult:
    folder = Path(config.run_dir).expanduser()
    report = read_report_json(folder / "report.json") if config.stage_spec.makes_report else None
    return RunResult(folder, report, plan=read_json(folder / PLAN_FILE) if config.stage == "plan" else None)

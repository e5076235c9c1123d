"""Runs specalign's command line, and records the CPU time of each command."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specalign.utils.files import read_json, write_json


def command(run: Path, name: str, overrides: Sequence[str], threads: int | None = None) -> None:
    """Runs one command, with its output in a log file.

    Only the first attempt's CPU time is recorded. So reused work keeps its time, and resumed work has none.
    """
    cost_file = _cost_file(run, name)
    is_first_attempt = not cost_file.exists()
    if is_first_attempt:
        write_json(cost_file, {"seconds": None})

    log_file = run.parent / "logs" / f"{run.name}-{name}.log"
    log_file.parent.mkdir(parents=True, exist_ok=True)
    environment = dict(os.environ)
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)

    arguments = [sys.executable, "-m", "specalign", f"run_dir={run}", "tracker=none", *overrides]
    with log_file.open("a") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)

    if status:
        sys.exit(f"{name} failed; see {log_file}.")
    if is_first_attempt:
        write_json(cost_file, {"seconds": usage.ru_utime + usage.ru_stime})


def train(run: Path, corpus: Path, recipes: dict[str, Sequence[str]], num_jobs: int) -> None:
    """Trains each recipe on one core, several at once. That is faster than one after another on all cores."""

    def train_one(name: str) -> None:
        command(run, name, [f"corpus.path={corpus}", f"name={name}", *recipes[name]], threads=1)

    with ThreadPoolExecutor(num_jobs) as pool:
        list(pool.map(train_one, recipes))


def seconds(run: Path, name: str) -> str:
    """Formats a command's CPU time for a table."""
    cpu_seconds = read_json(_cost_file(run, name))["seconds"]
    return "unknown: it was resumed" if cpu_seconds is None else f"{cpu_seconds:.0f}"


def _cost_file(run: Path, name: str) -> Path:
    return run / "costs" / f"{name}.json"

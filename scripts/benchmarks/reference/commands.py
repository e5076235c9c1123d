"""Runs specalign's command line, and records the CPU time of each command."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specalign.utils.files import read_json, write_json


def run_command(run_dir: Path, name: str, overrides: Sequence[str], num_threads: int | None = None) -> None:
    """Runs one command, with its output in a log file.

    Only the first attempt records its CPU time. So a command that finds its work done keeps the time it first took,
    and one that was interrupted and resumed has no time.
    """
    cost_file = _cost_file(run_dir, name)
    is_first_attempt = not cost_file.exists()
    if is_first_attempt:
        write_json(cost_file, {"seconds": None})

    log_file = run_dir.parent / "logs" / f"{run_dir.name}-{name}.log"
    log_file.parent.mkdir(parents=True, exist_ok=True)
    environment = dict(os.environ)
    if num_threads:
        environment["OMP_NUM_THREADS"] = str(num_threads)

    arguments = [sys.executable, "-m", "specalign", f"run_dir={run_dir}", "tracker=none", *overrides]
    with log_file.open("a") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)

    if status:
        sys.exit(f"{name} failed; see {log_file}.")
    if is_first_attempt:
        write_json(cost_file, {"seconds": usage.ru_utime + usage.ru_stime})


def train_recipes(run_dir: Path, corpus: Path, recipes: Mapping[str, Sequence[str]], num_workers: int) -> None:
    """Trains each recipe on one core, several at once. That is faster than one after another on all cores."""

    def train_one(name: str) -> None:
        run_command(
            run_dir,
            name,
            [f"corpus.path={corpus}", f"name={name}", *recipes[name]],
            num_threads=1,
        )

    with ThreadPoolExecutor(num_workers) as pool:
        list(pool.map(train_one, recipes))


def format_cpu_seconds(run_dir: Path, name: str) -> str:
    """Formats a command's CPU time for a table."""
    cpu_seconds = read_json(_cost_file(run_dir, name))["seconds"]
    return "unknown: it was resumed" if cpu_seconds is None else f"{cpu_seconds:.0f}"


def _cost_file(run_dir: Path, name: str) -> Path:
    return run_dir / "costs" / f"{name}.json"

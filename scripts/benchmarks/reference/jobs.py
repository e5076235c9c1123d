"""Runs specalign's command line, and notes what each training cost."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specalign.utils.files import read_json, write_json


def command(run: Path, name: str, overrides: Sequence[str], threads: int | None = None) -> None:
    """Finished work is reused, and keeps the CPU time of the command that did it. Resumed work has none."""
    if is_first := not _cost_file(run, name).exists():
        write_json(_cost_file(run, name), {"seconds": None})
    log = run.parent / "logs" / f"{run.name}-{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with log.open("a") as file:
        arguments = [sys.executable, "-m", "specalign", f"run_dir={run}", "tracker=none", *overrides]
        process = subprocess.Popen(arguments, stdout=file, stderr=file, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed; see {log}.")
    if is_first:
        write_json(_cost_file(run, name), {"seconds": usage.ru_utime + usage.ru_stime})


def seconds(run: Path, name: str) -> str:
    spent = read_json(_cost_file(run, name))["seconds"]
    return "unknown: it was resumed" if spent is None else f"{spent:.0f}"


def _cost_file(run: Path, name: str) -> Path:
    return run / "costs" / f"{name}.json"


def train(run: Path, corpus: Path, recipes: dict[str, Sequence[str]], num_jobs: int) -> None:
    """Each on a core of its own, which gets more done than one after another on all."""

    def one(name: str) -> None:
        command(run, name, [f"corpus.path={corpus}", f"name={name}", *recipes[name]], threads=1)

    with ThreadPoolExecutor(num_jobs) as pool:
        list(pool.map(one, recipes))

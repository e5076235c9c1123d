"""Runs a training command for training_against_commit.py, with whichever checkout of specalign is on PYTHONPATH.

For each line that it reads, it runs one step, and answers with that step's seconds and loss. Every commit advances its
progress bar once a step, so that is where it pauses.
"""

import json
import os
import runpy
import sys
import time
from typing import Any

from tqdm import tqdm


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdin.readline()
    start_time = time.perf_counter()
    update = tqdm.update

    def update_and_pause(progress_bar: Any, count: int = 1) -> None:
        nonlocal start_time
        update(progress_bar, count)
        if getattr(progress_bar, "unit", None) == "step":  # a disabled bar has no unit
            reply = {"seconds": time.perf_counter() - start_time, "loss": float(progress_bar.postfix.split("=")[1])}
            print(json.dumps(reply), file=replies, flush=True)
            sys.stdin.readline()
            start_time = time.perf_counter()

    tqdm.update = update_and_pause
    runpy.run_module("specalign", run_name="__main__")


if __name__ == "__main__":
    main()

"""Measures how memory and time grow with the number of rows, from the prompt file to the first training step.

It writes chats with answers, and has the real command line keep those answers and train EAGLE on them, for a tiny
random model. A second command then trains another drafter on the finished corpus, as a resumed one would. Linux only.
"""

import argparse
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from specalign.data.corpus import Corpus
from specalign.data.splits import TRAIN

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import tiny

_TEMPLATE_TOKENS = 21  # that the tiny tokenizer's chat template adds to a question and its answer
_POLL_SECONDS = 0.05
# Anonymous memory leaves out mapped files. The proportional size counts a page that forked workers share only once.
_ANONYMOUS_MEMORY = re.compile(r"Pss_Anon: +(\d+) kB")


@dataclass(frozen=True)
class Cost:
    """Holds the measurements of one command."""

    peak_bytes: int  # of the command and its worker processes together
    seconds_to_first_step: float  # from the start of the process until step 1 is saved


def write_chats(path: Path, num_rows: int, row_length: int) -> None:
    """Writes random chats, half question and half answer. The tiny tokenizer gives each character one token."""
    rng = random.Random(0)
    length = (row_length - _TEMPLATE_TOKENS) // 2
    with path.open("w") as file:
        for _ in range(num_rows):
            texts = ["".join(rng.choices(string.ascii_uppercase, k=size)) for size in (length, length + 1)]
            messages = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
            file.write(json.dumps({"messages": messages}) + "\n")


def anonymous_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(OSError):
                sizes = _ANONYMOUS_MEMORY.findall(Path(f"/proc/{member.pid}/smaps_rollup").read_text())
                total += 1024 * sum(map(int, sizes))
    return total


def measure_command(run_dir: Path, name: str, settings: list[str]) -> Cost:
    """Trains for three steps in a child process that saves each, and polls its memory and its checkpoints."""
    training = ["stage=eagle", f"name={name}", "train.max_steps=3", "train.save_minutes=1e-9", "tracker=none"]
    command = [sys.executable, "-m", "specalign", f"run_dir={run_dir}", *training, *settings]
    log_file = run_dir.with_name("log")
    peak_bytes = 0
    seconds_to_first_step = None

    start_time = time.perf_counter()
    with log_file.open("w") as log:
        process = psutil.Popen(command, stderr=log, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, anonymous_bytes(process))
            if seconds_to_first_step is None and any(run_dir.glob(f"checkpoints/{name}/step-*")):
                seconds_to_first_step = time.perf_counter() - start_time
            time.sleep(_POLL_SECONDS)

    if process.returncode or seconds_to_first_step is None:
        sys.exit(log_file.read_text())
    return Cost(peak_bytes, seconds_to_first_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--row-length", type=int, default=500, help="tokens in a row")
    args = parser.parse_args()

    print("| Rows | Tokens a row | Peak memory (MB) | To the first step (s) | Again: peak (MB) | Again: time (s) |")
    print("|--:|--:|--:|--:|--:|--:|")
    for num_rows in args.rows:
        with tempfile.TemporaryDirectory() as folder_name:
            folder = Path(folder_name)
            model = tiny.make_model(folder / "model", max_position_embeddings=2 * args.row_length)
            write_chats(folder / "chats.jsonl", num_rows, args.row_length)

            settings = [f"target.model={model}", f"data.path={folder / 'chats.jsonl'}", "data.answers=keep"]
            first = measure_command(folder / "run", "first", settings)
            again = measure_command(folder / "run", "again", settings)
            mean_length = Corpus(folder / "run" / "corpus").examples(TRAIN).lengths().mean()

        cells = [f"{cost.peak_bytes / 1e6:.0f} | {cost.seconds_to_first_step:.1f}" for cost in (first, again)]
        print(f"| {num_rows:,} | {mean_length:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

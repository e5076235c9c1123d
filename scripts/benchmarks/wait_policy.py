"""Times plain decoding under each OpenMP wait policy, on idle cores and with a busy process on every core.

python scripts/benchmarks/wait_policy.py

OpenMP reads its policy once, so each has a process of its own. They take turns, and the others sleep meanwhile.
"""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np

_PROMPT = "Write a long story about a lighthouse keeper."
_ONE_THREAD = "one thread"
_OPENMP_DEFAULT = "OpenMP's default"
_FIXED = {"SPECALIGN_FIXED_THREADS": "1"}
_POLICIES = {
    _ONE_THREAD: {"OMP_NUM_THREADS": "1"},
    _OPENMP_DEFAULT: _FIXED,
    "OMP_WAIT_POLICY=PASSIVE": _FIXED | {"OMP_WAIT_POLICY": "PASSIVE"},
    "threads follow the load (specalign's default)": {},
}
_VARIABLES = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", *_FIXED)


def serve(model: str, drafter: str | None) -> None:
    """Reads a number of tokens from each line of stdin, and prints the speed of decoding that many."""
    from specalign import SpeculativeDecoder

    decoder = SpeculativeDecoder.from_pretrained(model, drafter, 3 if drafter else None, device="cpu")
    for line in sys.stdin:
        print(decoder.generate(_PROMPT, int(line), stop_token_ids=[]).tokens_per_second, flush=True)


def measure(workers: dict[str, subprocess.Popen], num_turns: int, num_tokens: int) -> dict[str, list[float]]:
    speeds: dict[str, list[float]] = {name: [] for name in workers}
    names = list(workers)
    for turn in range(num_turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            worker = workers[name]
            print(num_tokens, file=worker.stdin, flush=True)
            speeds[name].append(float(worker.stdout.readline()))
    return speeds


def describe(speeds: dict[str, list[float]], name: str, baseline: str) -> str:
    """Gives the median speed, and the median of the turns' ratios with its 95% bootstrap interval."""
    ratios = np.divide(speeds[name], speeds[baseline])
    resampled = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return f"{np.median(speeds[name]):.0f} | {np.median(ratios):.2f} [{low:.2f}, {high:.2f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", help="drafts chains of 3")
    parser.add_argument("--spin-counts", type=int, nargs="*", default=[], help="further values of GOMP_SPINCOUNT")
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        serve(arguments.model, arguments.drafter)
        return

    policies = _POLICIES | {
        f"GOMP_SPINCOUNT={count}": _FIXED | {"GOMP_SPINCOUNT": str(count)} for count in arguments.spin_counts
    }
    environment = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    with ExitStack() as stack:

        def start(command: list[str], **options: object) -> subprocess.Popen:
            process = stack.enter_context(subprocess.Popen([sys.executable, *command], text=True, **options))
            stack.callback(process.kill)
            return process

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = {
            name: start([*sys.argv, "--worker"], env=environment | own, **pipes) for name, own in policies.items()
        }
        measure(workers, 1, arguments.tokens)  # the warm-up
        idle = measure(workers, arguments.turns, arguments.tokens)

        for _ in os.sched_getaffinity(0):
            start(["-c", "while True: pass"])
        busy = measure(workers, max(1, arguments.turns // 3), arguments.tokens)

    print(f"| Policy | Idle, tokens/s | Ratio to {_OPENMP_DEFAULT} | Busy, tokens/s | Ratio to {_ONE_THREAD} |")
    print("|---|--:|--:|--:|--:|")
    for name in policies:
        print(f"| {name} | {describe(idle, name, _OPENMP_DEFAULT)} | {describe(busy, name, _ONE_THREAD)} |")


if __name__ == "__main__":
    main()

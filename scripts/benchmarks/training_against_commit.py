"""Times training on a CPU in this checkout against a checkout of another commit. The two take turns step by step.

git worktree add /tmp/other COMMIT
python scripts/benchmarks/training_against_commit.py --other /tmp/other preset=quickstart data.max_rows=64

Further arguments are settings for both. Each checkout generates its own corpus, and reads its own hidden states.
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from against_commit import ROOT, Checkout, Timing, Worker, estimate_ratio
from benchmarking import CPU, format_estimate, print_table

from specalign.evaluation.timing import rotated_order

_WARM_UP_STEPS = 2  # the first also loads the models, and may generate the corpus


def compare_training(method: str, checkouts: Sequence[Checkout], num_steps: int, settings: list[str]) -> list[str]:
    """Trains one drafter in each checkout, and returns the table's row."""
    settings = [f"stage={method}", f"train.max_steps={_WARM_UP_STEPS + num_steps}", *settings]
    settings += ["train.num_checkpoints=1", "tracker=none", "target.device=cpu"]

    timings: list[list[Timing]] = [[] for _ in checkouts]
    with ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            worker = Worker(checkout, "training_worker.py", [f"run_dir={checkout.scratch}/run", *settings])
            workers.append(stack.enter_context(closing(worker)))

        for step in range(_WARM_UP_STEPS + num_steps):
            for index in rotated_order(len(workers), first=step):
                reply = workers[index].call("step")
                timings[index].append(Timing(output=reply["loss"], num_tokens=1, seconds=reply["seconds"]))

    ours, theirs = (steps[_WARM_UP_STEPS:] for steps in timings)
    loss_difference = max(abs(one.output - other.output) for one, other in zip(*timings, strict=True))
    milliseconds = [f"{1000 * sum(step.seconds for step in steps) / num_steps:.0f}" for steps in (ours, theirs)]
    return [method, *milliseconds, format_estimate(estimate_ratio(ours, theirs), digits=3), f"{loss_difference:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--other", type=Path, required=True, help="a checkout of the other commit")
    parser.add_argument("--methods", nargs="+", default=["eagle", "dspark", "medusa", "distill"])
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        checkouts = [Checkout(ROOT, Path(folder) / "this"), Checkout(args.other.resolve(), Path(folder) / "other")]
        rows = [compare_training(method, checkouts, args.steps, args.settings) for method in args.methods]

    header = ["", "this, ms a step", "other, ms a step", "speed ratio [95%]", "largest difference in loss"]
    print_table(CPU, header, rows)


if __name__ == "__main__":
    main()

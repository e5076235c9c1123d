"""Times this checkout against a checkout of another commit, interleaved in one run, greedy and on a CPU.

git worktree add /tmp/other COMMIT
python scripts/benchmarks/against_commit.py --other /tmp/other --prompts prompts.jsonl --drafter FOLDER

Each checkout decodes in a process of its own. The two take turns prompt by prompt, and the idle one is stopped.
`stage=generate` runs as a whole command, in each checkout alternately, and its speed is the one that it logs.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarking import CPU, format_estimate, format_matches, print_table
from tqdm import tqdm

from specalign.evaluation.figures import speed_ratio
from specalign.evaluation.metrics import Estimate, bootstrap
from specalign.evaluation.timing import rotated_order

ROOT = Path(__file__).resolve().parents[2]

_WARM_UP_PROMPT = "Say hello."
_WARM_UP_TOKENS = 8
_GENERATE_TOTALS = re.compile(r"generate: \d+ answers, (?P<tokens>\d+) tokens .* at (?P<speed>\d+) tokens/s")


@dataclass(frozen=True)
class Checkout:
    """Holds a copy of the repository, and a temporary folder for all that its processes write."""

    root: Path
    scratch: Path

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": str(self.root), "SPECALIGN_COSTS": str(self.scratch / "costs")}


@dataclass(frozen=True)
class Timing:
    """Holds the speed of one answer, or of one run of `stage=generate`."""

    output: object  # the answer's token ids, or the corpus's id
    num_tokens: int
    seconds: float


class Worker:
    """Runs a worker script for one checkout. The process is stopped except during `call`."""

    def __init__(self, checkout: Checkout, script: str = "checkout_worker.py", arguments: Sequence[str] = ()) -> None:
        self.checkout = checkout
        self._process = subprocess.Popen(
            [sys.executable, ROOT / "scripts" / "benchmarks" / script, *arguments],
            env=checkout.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._process.send_signal(signal.SIGSTOP)

    def call(self, name: str, **arguments: object) -> dict[str, Any]:
        """Sends one command, and returns the reply."""
        assert self._process.stdout is not None
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # a worker that has ended is reported below
            print(json.dumps({"name": name, "arguments": arguments}), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            sys.exit(f"The worker of {self.checkout.root} ended with status {self._process.wait()}.")

        # An idle process would otherwise spin in its thread pool for a while.
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def load_decoder(worker: Worker, drafter: str | None, shape: str | None, args: argparse.Namespace) -> None:
    """Replaces the worker's decoder, and warms it up."""
    reply = worker.call(
        "load", target=args.target, drafter=drafter, draft_shape=shape, device="cpu", layer_kernel=args.layer_kernel
    )
    root = worker.checkout.root
    if Path(reply["package"]).parents[1] != root:
        sys.exit(f"The worker of {root} imported {reply['package']} instead.")
    if drafter is None:
        print(f"{root}: {reply['kernel_path']}")

    worker.call("generate", prompt=_WARM_UP_PROMPT, max_new_tokens=_WARM_UP_TOKENS)


def compare_decoding(name: str, workers: Sequence[Worker], prompts: Sequence[Any], max_new_tokens: int) -> list[str]:
    """Has the workers answer each prompt in alternating order, and returns the table's row."""
    decode_timings: list[list[Timing]] = [[] for _ in workers]
    whole_timings: list[list[Timing]] = [[] for _ in workers]
    for prompt_index, prompt in enumerate(tqdm(prompts, desc=name, unit="prompt")):
        for index in rotated_order(len(workers), first=prompt_index):
            reply = workers[index].call("generate", prompt=prompt, max_new_tokens=max_new_tokens)
            token_ids = reply["token_ids"]

            # The first token comes from the prefill.
            num_decoded = len(token_ids) - 1
            decode_seconds = num_decoded / reply["tokens_per_second"] if num_decoded else 0.0
            decode_timings[index].append(Timing(token_ids, num_decoded, decode_seconds))
            whole_timings[index].append(Timing(token_ids, len(token_ids), reply["seconds"]))

    return make_row(name, *decode_timings, ratio_with_prefill=estimate_ratio(*whole_timings))


def run_generate_stage(checkout: Checkout, prompts_file: Path, args: argparse.Namespace) -> Timing:
    """Runs `stage=generate` in a new run folder, and reads its log and its corpus's id."""
    with tempfile.TemporaryDirectory(dir=checkout.scratch) as folder:
        run_dir = Path(folder) / "run"
        overrides = [
            "stage=generate",
            "tracker=none",
            "target.device=cpu",
            f"run_dir={run_dir}",
            f"target.model={args.target}",
            f"target.layer_kernel={args.layer_kernel}",
            f"data.path={prompts_file}",
            f"generate.max_new_tokens={args.generate_tokens}",
            f"generate.batch_size={args.generate_batch_size}",
        ]
        # `python -m` looks in the working directory first, so that must not hold another checkout.
        command = [sys.executable, "-m", "specalign", *overrides]
        result = subprocess.run(command, cwd=folder, env=checkout.environment, capture_output=True, text=True)

        log = result.stdout + result.stderr
        totals = _GENERATE_TOTALS.search(log)
        if result.returncode or totals is None:
            sys.exit(f"stage=generate failed in {checkout.root}:\n{log}")
        manifest = json.loads((run_dir / "corpus" / "manifest.json").read_text())

    num_tokens = int(totals["tokens"])
    return Timing(manifest["id"], num_tokens, seconds=num_tokens / int(totals["speed"]))


def compare_generate_stage(checkouts: Sequence[Checkout], prompts_file: Path, args: argparse.Namespace) -> list[str]:
    """Runs the stage in each checkout in alternating order, and returns the table's row."""
    timings: list[list[Timing]] = [[] for _ in checkouts]
    for repeat in tqdm(range(args.generate_repeats), desc="stage=generate", unit="pair"):
        for index in rotated_order(len(checkouts), first=repeat):
            timings[index].append(run_generate_stage(checkouts[index], prompts_file, args))

    # The logged speed includes the prefills, so both ratios are the same.
    return make_row("stage=generate", *timings, ratio_with_prefill=estimate_ratio(*timings))


def estimate_ratio(ours: Sequence[Timing], theirs: Sequence[Timing]) -> Estimate:
    """Returns this checkout's speed over the other's, with an interval over the pairs of timings."""
    return bootstrap(
        speed_ratio,
        [timing.num_tokens for timing in ours],
        [timing.seconds for timing in ours],
        [timing.num_tokens for timing in theirs],
        [timing.seconds for timing in theirs],
    )


def format_speed(timings: Sequence[Timing]) -> str:
    seconds = sum(timing.seconds for timing in timings)
    return f"{sum(timing.num_tokens for timing in timings) / seconds:.1f}" if seconds else ""


def make_row(name: str, ours: Sequence[Timing], theirs: Sequence[Timing], *, ratio_with_prefill: Estimate) -> list[str]:
    return [
        name,
        format_speed(ours),
        format_speed(theirs),
        format_estimate(estimate_ratio(ours, theirs), digits=3),
        format_estimate(ratio_with_prefill, digits=3),
        format_matches([timing.output for timing in ours], [timing.output for timing in theirs]),
    ]


def compare_decoders(
    checkouts: Sequence[Checkout], prompts: Sequence[Any], args: argparse.Namespace
) -> list[list[str]]:
    """Returns a row for plain decoding, and one for each drafter at each shape."""
    cases = [(None, None), *((drafter, shape) for drafter in args.drafter for shape in args.shapes)]

    rows = []
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(checkout))) for checkout in checkouts]
        for drafter, shape in cases:
            for worker in workers:
                load_decoder(worker, drafter, shape, args)
            name = f"{drafter}, {shape}" if drafter else "plain"
            rows.append(compare_decoding(name, workers, prompts, args.max_new_tokens))
    return rows


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--other", type=Path, required=True, help="a checkout of the other commit")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", nargs="+", action="extend", default=[], help="folders that both commits read")
    parser.add_argument("--shapes", nargs="+", default=["chain:3", "auto"])
    parser.add_argument("--layer-kernel", default="auto")
    parser.add_argument("--prompts", type=Path, required=True, help="JSONL with `messages`, not used in training")
    parser.add_argument("--num-prompts", type=int, default=12, help="for each decoder; 0 skips the decoders")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--generate-prompts", type=int, default=64)
    parser.add_argument("--generate-tokens", type=int, default=64)
    parser.add_argument("--generate-batch-size", type=int, default=32)
    parser.add_argument("--generate-repeats", type=int, default=4, help="runs in each checkout; 0 skips the stage")

    args = parser.parse_args()
    if not (args.other / "specalign" / "__init__.py").exists():
        parser.error(f"{args.other} is not a checkout of specalign.")
    # The stage runs in another working directory.
    if Path(args.target).is_dir():
        args.target = str(Path(args.target).resolve())
    return args


def main() -> None:
    args = parse_args()
    lines = [line for line in args.prompts.read_text(encoding="utf-8").split("\n") if line.strip()]

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkouts = [Checkout(ROOT, scratch / "this"), Checkout(args.other.resolve(), scratch / "other")]
        for checkout in checkouts:
            checkout.scratch.mkdir()

        if args.num_prompts:
            prompts = [json.loads(line)["messages"] for line in lines[: args.num_prompts]]
            rows += compare_decoders(checkouts, prompts, args)

        if args.generate_repeats:
            prompts_file = scratch / "prompts.jsonl"
            prompts_file.write_text("\n".join(lines[: args.generate_prompts]) + "\n", encoding="utf-8")
            rows.append(compare_generate_stage(checkouts, prompts_file, args))

    header = ["", "this, tokens/s", "other, tokens/s", "ratio [95%]", "with the prefill", "equal answers or corpus ids"]
    print_table(CPU, header, rows)


if __name__ == "__main__":
    main()

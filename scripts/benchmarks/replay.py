"""Times the replay of a drafter's checkpoints against decoding with them, on the run's held-out prompts.

python -m specalign stage=distill name=ten train.max_steps=10 train.save_every=1
python scripts/benchmarks/replay.py runs/default ten

Both times include loading the checkpoints, and generating the target's own answers.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarking import CPU, format_gflops, format_matches, print_table
from time_slicing import run_time_sliced

from specalign.cli.compose import compose_command
from specalign.data.corpus import Corpus
from specalign.data.splits import TEST
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.comparison import compare
from specalign.evaluation.workload import Candidate, Workload
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.training.checkpoints import find_checkpoints
from specalign.workspace.run import Run


@dataclass(frozen=True)
class CheckpointAcceptance:
    """Holds the figures of one checkpoint that replay must reproduce exactly."""

    accepted_length: float
    acceptance_rate: float | None
    acceptance_by_position: list[float | None] | None


def prepare_evaluation(args: argparse.Namespace, is_replayed: bool) -> Callable[[], list[CheckpointAcceptance]]:
    """Loads the target, and returns a function that measures the acceptance of every checkpoint."""
    config = compose_command(["stage=evaluate", f"run_dir={args.run_dir}", "target.device=cpu"]).config
    run = Run(config)
    target = run.target

    chain = DraftShape.chain(config.eval.chain_length)
    candidates = [
        Candidate(stored.name, stored.method, stored.step, stored.load, shapes=[chain], is_replayed=is_replayed)
        for stored in find_checkpoints(run.checkpoints_folder, args.name)[args.name]
    ]

    prompts = [example.prompt_ids for example in Corpus(run.corpus_folder).examples(TEST)]
    workload = Workload(
        dataset="held-out",
        prompts=prompts[: args.num_prompts],
        max_new_tokens=args.max_new_tokens,
        sampling=run.sampling(config.eval),
        stop_ids=run.source.stop_ids,
        seed=0,
        is_timed=False,
        replay_batch_size=config.generate.batch_size or CPU_BATCH_SIZE,
    )

    def measure_acceptance() -> list[CheckpointAcceptance]:
        results = compare(target, candidates, workload, max_loaded=len(candidates))
        return [
            CheckpointAcceptance(result.accepted_length, result.acceptance_rate, result.acceptance_by_position)
            for result in results
            if not result.is_plain
        ]

    return measure_acceptance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("name", help="the drafter whose checkpoints are measured")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()

    results = run_time_sliced(
        {
            "decoded": partial(prepare_evaluation, args, is_replayed=False),
            "replayed": partial(prepare_evaluation, args, is_replayed=True),
        }
    )

    baseline = results["decoded"]
    rows = []
    for name, result in results.items():
        accepted_lengths = [checkpoint.accepted_length for checkpoint in result.output]
        rows.append(
            [
                name,
                format_gflops(result.flops),
                f"{result.seconds:.0f}",
                f"{result.seconds / baseline.seconds:.2f}",
                f"{min(accepted_lengths):.2f} to {max(accepted_lengths):.2f}",
                format_matches(result.output, baseline.output),
            ]
        )
    print_table(CPU, ["", "the machine", "seconds", "share", "accepted length", "acceptance equal to decoded"], rows)


if __name__ == "__main__":
    main()

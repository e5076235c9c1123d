"""Replaying a drafter's checkpoints against decoding with them, on the run's held-out prompts.

Both times include loading the checkpoints, and the target's own answers.

python -m specalign stage=distill name=ten train.max_steps=10 train.save_every=1
python scripts/benchmarks/replay.py runs/default ten
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from benchmarking import print_table, share_machine

from specalign.cli.compose import build_config
from specalign.data.corpus import Corpus
from specalign.data.splits import TEST
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.comparison import compare
from specalign.evaluation.workload import Candidate, Workload
from specalign.training.checkpoints import find_checkpoints
from specalign.workspace.run import Run


def evaluating(args: argparse.Namespace, is_replayed: bool) -> Callable[[], list[tuple]]:
    """Loads the target, and returns a function that measures the acceptance of every checkpoint."""
    run = Run(build_config(["stage=evaluate", f"run_dir={args.run_dir}", "target.device=cpu"])[0])
    target = run.target
    chain = DraftShape.chain(run.config.eval.chain_length)
    candidates = [
        Candidate(stored.name, stored.method, stored.step, stored.load, shapes=[chain], is_replayed=is_replayed)
        for stored in find_checkpoints(run.checkpoints_folder, args.name)[args.name]
    ]
    prompts = [example.prompt_ids for example in Corpus(run.corpus_folder).examples(TEST)]
    workload = Workload(
        dataset="held-out",
        prompts=prompts[: args.num_prompts],
        max_new_tokens=args.max_new_tokens,
        sampling=run.sampling(run.config.eval),
        stop_ids=run.source.stop_ids,
        seed=0,
        is_timed=False,
        replay_batch_size=run.config.generate.batch_size,
    )

    def measure_acceptance() -> list[tuple]:
        _, *drafted = compare(target, candidates, workload, max_loaded=len(candidates))
        return [(result.accepted_length, result.acceptance_rate, result.acceptance_by_position) for result in drafted]

    return measure_acceptance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("name")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()

    results = share_machine({"decoded": partial(evaluating, args, False), "replayed": partial(evaluating, args, True)})
    live, table = results["decoded"], []
    for name, finish in results.items():
        equal = f"{sum(a == b for a, b in zip(finish.result, live.result, strict=True))} of {len(live.result)}"
        lengths = [length for length, *_ in finish.result]
        times = f"{finish.seconds:.0f}", f"{finish.seconds / live.seconds:.2f}"
        table.append([name, finish.machine, *times, f"{min(lengths):.2f} to {max(lengths):.2f}", equal])
    header = ["", "the machine", "seconds", "share", "accepted length", "acceptance equal to decoded"]
    print_table(torch.device("cpu"), header, table)


if __name__ == "__main__":
    main()

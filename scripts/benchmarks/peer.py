"""Compares specalign's EAGLE-3 training with that of speculators, on one corpus, at equal tokens and at equal seconds.

speculators is tuned on the validation rows with seed 0. Its best setting then fixes the tokens and the CPU seconds
that specalign's defaults get. For those few tokens, specalign is also tuned in the same way.
Every training has one thread, and the script resumes if it is stopped.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import torch
from benchmarking import CPU, format_estimate, print_table
from peer_training import Trained, open_run, train_ours, train_peer, write_peer_data

from specalign.data.splits import VALIDATION
from specalign.decoding.request import RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import Estimate, bootstrap
from specalign.evaluation.replay import Recording
from specalign.workspace.evaluation.prompts import unseen_prompts
from specalign.workspace.run import Run

CHAIN = DraftShape.chain(3)

# The first is speculators' default.
_LOW_MOMENTUM = ["--muon-momentum", "0.8"]
PEER_SETTINGS = {
    "muon-1e-3": [],
    "muon-4e-3": ["--lr", "4e-3"],
    "muon-4e-3-momentum-0.8": ["--lr", "4e-3", *_LOW_MOMENTUM],
    "muon-8e-3-momentum-0.8": ["--lr", "8e-3", *_LOW_MOMENTUM],
    "muon-1.6e-2-momentum-0.8": ["--lr", "1.6e-2", *_LOW_MOMENTUM],
    "muon-4e-3-momentum-0.8-decay-0.8": ["--lr", "4e-3", *_LOW_MOMENTUM, "--ttt-step-loss-decay", "0.8"],
    "muon-8e-3-momentum-0.8-warm-up": ["--lr", "8e-3", *_LOW_MOMENTUM, "--scheduler-warmup-ratio", "0.05"],
    "adamw-1e-3-warm-up": ["--optimizer", "adamw", "--scheduler-warmup-ratio", "0.05"],
}
_ADAMW_STEPS = 1.55  # that take as long as one of its steps with Muon

# A step of two rows is about as large as one of speculators'. The last two train the norms' weights faster.
OUR_SETTINGS = {
    "defaults": [],
    "2-rows": ["train.batch_size=2"],
    "2-rows-faster-norms": ["train.batch_size=2", "train.learning_rate=8e-3", "train.muon_rate_factor=0.5"],
    "1-row-faster-norms": ["train.batch_size=1", "train.learning_rate=6e-3", "train.muon_rate_factor=0.5"],
}


class Replays:
    """Replays drafters along the target's answers to some prompts."""

    def __init__(self, run: Run, prompts: Sequence[list[int]]) -> None:
        self._target = run.target
        self._replay = functools.cache(self._replay_anew)
        self._recording = Recording(
            run.target,
            prompts,
            max_new_tokens=run.config.generate.max_new_tokens,
            sampling=SamplingParams(),
            stop_ids=run.source.stop_ids,
            batch_size=32,
            process_group=run.process_group,
        )

    def counts(self, drafters: Sequence[Trained]) -> list[list[int]]:
        """Returns each prompt's tokens, and then its rounds, each summed over the drafters."""
        outputs_by_drafter = [self._replay(drafter) for drafter in drafters]
        rounds_by_prompt = [
            [round_ for output in outputs for round_ in output.rounds]
            for outputs in zip(*outputs_by_drafter, strict=True)
        ]
        num_tokens = [sum(round_.emitted for round_ in rounds) for rounds in rounds_by_prompt]
        return [num_tokens, [len(rounds) for rounds in rounds_by_prompt]]

    def _replay_anew(self, drafter: Trained) -> list[RequestOutput]:
        proposer = StoredDrafter.open(Path(drafter.folder)).load(self._target)
        self._recording.include(proposer.aux_layer_ids)
        return self._recording.replay(proposer, CHAIN)


def accepted_length(counts: list[list[int]]) -> Estimate:
    return bootstrap(lambda tokens, rounds: tokens / rounds, *counts)


def lead(counts: list[list[int]], peer_counts: list[list[int]]) -> Estimate:
    return bootstrap(
        lambda tokens, rounds, peer_tokens, peer_rounds: tokens / rounds - peer_tokens / peer_rounds,
        *counts,
        *peer_counts,
    )


def tune(trainer: str, started: dict[str, Future[Trained]], validation: Replays) -> str:
    """Prints each setting's accepted length on the validation rows, and returns the best setting's name."""
    trained = {name: future.result() for name, future in started.items()}
    lengths = {name: accepted_length(validation.counts([drafter])) for name, drafter in trained.items()}

    rows = [[name, f"{trained[name].seconds:.0f}", format_estimate(lengths[name], 3)] for name in trained]
    print_table(CPU, [f"{trainer}, seed 0", "CPU s", "validation"], rows)
    return max(lengths, key=lambda name: lengths[name].value or 0)


def plot(lengths: dict[str, Estimate], path: Path) -> None:
    """Draws a bar for each accepted length, from 1, which is plain decoding's."""
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "specalign"}
    figure, axes = pyplot.subplots(figsize=(7.5, 2.3), layout="constrained")
    for name, length in lengths.items():
        assert length.value is not None and length.interval is not None
        low, high = length.interval
        colour = "tab:blue" if name.startswith("specalign") else "darkgrey"
        axes.barh(name, length.value - 1, left=1, color=colour, xerr=[[length.value - low], [high - length.value]])
        axes.annotate(f"{length.value:.2f}", (high, name), xytext=(4, 0), textcoords="offset points", va="center")

    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Accepted length of EAGLE-3, {CHAIN}")
    figure.savefig(path, metadata={"Date": None})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, help="a run that has a corpus with stored hidden states")
    parser.add_argument("--prompts", type=Path, required=True, help="the prompts to report on")
    parser.add_argument("--python", required=True, help="the interpreter of speculators' environment")
    parser.add_argument("--peer-steps", type=int, default=76)
    parser.add_argument("--peer-settings", nargs="+", choices=PEER_SETTINGS, default=list(PEER_SETTINGS))
    parser.add_argument("--our-settings", nargs="+", choices=OUR_SETTINGS, default=list(OUR_SETTINGS))
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the result in; it needs matplotlib")
    parser.add_argument("--num-seeds", type=int, default=3)
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--num-workers", type=int, default=os.cpu_count())
    args = parser.parse_args()

    # speculators runs in a folder of its own.
    args.run_dir = args.run_dir.absolute()
    args.python = str(Path(args.python).absolute())
    return args


def main() -> None:
    args = parse_arguments()
    run = open_run(args.run_dir, f"eval.path={args.prompts}", f"eagle.vocab_size={args.vocab_size}")
    assert run.corpus is not None, f"{args.run_dir} has no corpus"
    peer_flags = write_peer_data(run)
    validation = Replays(run, [example.prompt_ids for example in run.corpus.examples(VALIDATION)])
    seeds = range(args.num_seeds)

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.num_workers, context, torch.set_num_threads, (1,)) as pool:

        def start_peer(name: str, seed: int) -> Future[Trained]:
            num_steps = round(args.peer_steps * (_ADAMW_STEPS if name.startswith("adamw") else 1))
            flags = [*peer_flags, "--max-steps", str(num_steps), *PEER_SETTINGS[name], "--seed", str(seed)]
            return pool.submit(train_peer, args.run_dir, f"{name}-seed-{seed}", args.python, flags)

        def start_ours(name: str, seed: int, **limit: float) -> Future[Trained]:
            overrides = ["train.precision=fp32", f"seed={seed}", f"eagle.vocab_size={args.vocab_size}"]
            return pool.submit(train_ours, args.run_dir, f"{name}-seed-{seed}", overrides + OUR_SETTINGS[name], **limit)

        peer_best = tune("speculators", {name: start_peer(name, seed=0) for name in args.peer_settings}, validation)
        peers = [future.result() for future in [start_peer(peer_best, seed) for seed in seeds]]

        def start_at_equal_tokens(name: str, seed: int) -> Future[Trained]:
            return start_ours(name, seed, max_tokens=peers[seed].num_tokens)

        our_best = tune("specalign", {name: start_at_equal_tokens(name, 0) for name in args.our_settings}, validation)
        futures = {
            f"specalign, equal tokens, {label}": [start_at_equal_tokens(name, seed) for seed in seeds]
            for name, label in {our_best: "tuned", "defaults": "defaults"}.items()
        }
        futures["specalign, equal seconds, defaults"] = [
            start_ours("defaults", seed, max_seconds=peers[seed].seconds) for seed in seeds
        ]
        ours = {name: [future.result() for future in by_seed] for name, by_seed in futures.items()}

    unseen = unseen_prompts(run, run.corpus.seen_among(run.eval_keys))
    replays = Replays(run, [prompt.token_ids for prompt in unseen])
    peer_counts = replays.counts(peers)
    rows = []
    lengths = {}
    for name, drafters in {"speculators, tuned": peers, **ours}.items():
        counts = replays.counts(drafters)
        lengths[name] = accepted_length(counts)
        rows.append(
            [
                name,
                f"{statistics.mean(drafter.seconds for drafter in drafters):.0f}",
                f"{statistics.mean(drafter.num_tokens for drafter in drafters):,.0f}",
                format_estimate(lengths[name]),
                ", ".join(f"{accepted_length(replays.counts([drafter])).value:.2f}" for drafter in drafters),
                "" if drafters is peers else format_estimate(lead(counts, peer_counts), 3),
            ]
        )
    print_table(CPU, ["trainer", "CPU s", "answer tokens", "accepted length", "by seed", "lead"], rows)
    if args.plot:
        plot(lengths, args.plot)


if __name__ == "__main__":
    main()

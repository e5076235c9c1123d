"""The scheduler, lookup, the verification rules and SSD, each against its plainer rival. Prefill is excluded.

python scripts/benchmarks/adaptive.py lengths --prompts question.jsonl gsm8k.jsonl --summaries dolly.jsonl
"""

import argparse
import copy
import json
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from benchmarking import print_table
from tqdm import tqdm

from specalign.data.prompts import read_prompts, spread_over_categories
from specalign.data.settings import DatasetSpec
from specalign.data.tokenization import PromptEncoder
from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.rejection_sampler import BLOCK, TOKEN
from specalign.decoding.request_stats import request_stats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Request, RequestOutput
from specalign.decoding.shapes import AUTO, DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.drafters.ssd.proposer import SSDProposer, SSDReport
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.figures import accepted_length_gain, compute_figures
from specalign.evaluation.metrics import is_looping
from specalign.evaluation.timing import benchmark_interleaved
from specalign.target.chat import encode_chat
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.target.static_cache import make_cache
from specalign.target.weights import load_weights

SUMMARY_TOKENS = range(200, 400)
EDITS = (
    "Add a comment above each step of this code",
    "Rename this function to `solve`",
    "Remove the docstring from this code",
    "Make this function raise a ValueError if an argument is None",
)
Contenders = dict[str, Decoder]  # the first is the one that the others are compared with


def apart(model: ModelRunner) -> ModelRunner:
    """The same weights, with a cache of its own."""
    other = copy.copy(model)
    other.request_cache = make_cache(model.capture)
    return other


def in_shapes(target: ModelRunner, load: Callable[[ModelRunner], Proposer], shapes: list[str]) -> Contenders:
    drafted = {shape: Decoder(apart(target), load(target), DraftShape.parse(shape)) for shape in shapes}
    return {"plain": Decoder(target)} | drafted


def lengths(target: ModelRunner, args: argparse.Namespace) -> Contenders:
    return in_shapes(target, StoredDrafter.find(args.drafter).load, args.shapes)


def useless(target: ModelRunner, args: argparse.Namespace) -> Contenders:
    """The draft with its head's rows shuffled: it costs as much and is as sure of itself, and is never right."""
    source = ModelSource.find(args.drafter)
    model = load_weights(source, target.placement.device, target.placement.dtype)
    head = copy.deepcopy(model.get_output_embeddings())
    head.weight.data = head.weight[torch.randperm(len(head.weight), generator=torch.manual_seed(0))]
    model.set_output_embeddings(head)
    draft = ModelRunner.for_inference(model, source, target.placement)
    return in_shapes(target, lambda _: DraftModelProposer(apart(draft)), args.shapes)


def lookup(target: ModelRunner, args: argparse.Namespace) -> Contenders:
    return lengths(target, args) | {"lookup alone": Decoder(apart(target), LookupProposer(target), AUTO)}


def rules(target: ModelRunner, args: argparse.Namespace) -> Contenders:
    drafter, shape = StoredDrafter.find(args.drafter), DraftShape.parse(args.shapes[0])
    return {rule: Decoder(apart(target), drafter.load(target), shape, rule=rule) for rule in (TOKEN, BLOCK)}


class Recorded(SSDProposer):
    reports: list[SSDReport]

    def finish(self) -> None:
        super().finish()
        self.reports.append(replace(self.report))


def ssd(target: ModelRunner, args: argparse.Namespace) -> Contenders:
    contenders, shape = lengths(target, args), DraftShape.parse(args.shapes[0])
    for fan_out in args.fan_outs:
        remote = Recorded(StoredDrafter.find(args.drafter).folder, target, target.placement, shape.depth, fan_out, 1.0)
        remote.reports = []
        contenders[f"SSD, fan-out {fan_out}"] = Decoder(target, remote, shape)
    return contenders


EXPERIMENTS = {experiment.__name__: experiment for experiment in (lengths, useless, lookup, rules, ssd)}


def read_sets(target: ModelRunner, args: argparse.Namespace) -> dict[str, list[list[int]]]:
    tokenizer = target.source.tokenizer

    def read(path: Path) -> list[list[int]]:
        prompts = read_prompts(DatasetSpec.of(str(path)), PromptEncoder(tokenizer, target.context_length))
        return [prompt.token_ids for prompt in spread_over_categories(prompts, None)]

    sets = {path.stem: read(path) for path in args.prompts}
    if args.summaries:
        long = [prompt for prompt in read(args.summaries) if len(prompt) in SUMMARY_TOKENS]
        sets["summaries"] = [prompt for prompt in long if "summar" in tokenizer.decode(prompt[:60]).lower()]
    if args.edits:
        rows = map(json.loads, args.edits.read_text(encoding="utf-8").splitlines())
        codes = [(row["prompt"] + row["canonical_solution"]).strip() for row in rows]
        texts = [
            f"{edit}. Reply with the whole code.\n\n```python\n{code}\n```" for code, edit in zip(codes, cycle(EDITS))
        ]
        sets["edits"] = [encode_chat(tokenizer, [{"role": "user", "content": text}]) for text in texts]
    return {name: prompts[args.skip : args.skip + args.num_prompts] for name, prompts in sets.items()}


def abreast(decoders: list[Decoder], job: Request) -> list[RequestOutput]:
    """Whichever is behind in the text runs a round, so that a machine whose speed changes treats all alike."""
    runs = [decoder.run([job]) for decoder in decoders]
    rows = [next(run) for run in runs]
    while unfinished := [index for index, row in enumerate(rows) if not row.finish_reason]:
        next(runs[min(unfinished, key=lambda index: len(rows[index].sequence))])
    return [row.decoded() for row in rows]


def decode(decoders: list[Decoder], prompts: list[list[int]], args: argparse.Namespace) -> list[list[RequestOutput]]:
    source = decoders[0].target.source
    sampling = SamplingParams(args.temperature, repetition_penalty=default_repetition_penalty(source))
    options = args.max_new_tokens, sampling, source.stop_ids
    if args.experiment == "ssd":
        # Its process would prepare drafts during the others' rounds.
        return benchmark_interleaved(decoders, prompts, *options, 0, "decode")
    abreast(decoders, Request(prompts[0][-8:], 8, sampling))
    for decoder in decoders:
        decoder.policy.reset()
    answers = [abreast(decoders, Request(prompt, *options, seed)) for seed, prompt in enumerate(tqdm(prompts))]
    return [list(own) for own in zip(*answers, strict=True)]


def with_interval(value: float | None, interval: list[float] | None, digits: int = 2) -> str:
    if value is None:
        return ""
    bounds = f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
    return f"{value:.{digits}f}{bounds}"


def print_results(
    target: ModelRunner, answers: dict[str, list[RequestOutput]], sets: list[str], is_greedy: bool
) -> None:
    """Compares each decoder with the first, and with `auto` if that ran. `sets` names the set of each answer."""
    baseline = next(iter(answers))
    set_names = list(dict.fromkeys(sets))
    stats = {name: [request_stats(output) for output in outputs] for name, outputs in answers.items()}

    def stats_in_set(name: str, set_name: str) -> list:
        return [answer for answer, answer_set in zip(stats[name], sets, strict=True) if answer_set == set_name]

    table = []
    for name, outputs in answers.items():
        figures = compute_figures(stats[name], stats[baseline], is_greedy)
        by_set = [
            compute_figures(stats_in_set(name, set_name), stats_in_set(baseline, set_name), is_greedy)
            for set_name in set_names
        ]
        gain = accepted_length_gain(outputs, answers[baseline])
        looping_share = sum(is_looping(output.token_ids) for output in outputs) / len(outputs)

        speedup_over_auto = ""
        if "auto" in stats:
            against_auto = compute_figures(stats[name], stats["auto"], is_greedy)
            speedup_over_auto = with_interval(against_auto.speedup, against_auto.speedup_interval, digits=3)

        table.append(
            [
                name,
                f"{figures.tokens_per_second:.1f}",
                with_interval(figures.speedup, figures.speedup_interval, digits=3),
                f"{figures.end_to_end_speedup:.3f}",
                speedup_over_auto,
                with_interval(figures.accepted_length, figures.accepted_length_interval),
                with_interval(gain.value, gain.interval),
                *(f"{set_figures.speedup:.2f}" for set_figures in by_set),
                f"{looping_share:.0%}",
                f"{figures.matches_plain:.0%}" if is_greedy else "",
            ]
        )

    header = ["decoder", "tokens/s", f"against {baseline}", "with the prefill", "against auto", "accepted length"]
    print_table(target.device, [*header, "gain", *set_names, "looping", "equal answers"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--prompts", type=Path, nargs="+", default=[], help="a file for each set of prompts")
    parser.add_argument("--summaries", type=Path, help="a file whose long prompts that ask for a summary are a set")
    parser.add_argument("--edits", type=Path, help="HumanEval.jsonl, whose solutions become requests for an edit")
    parser.add_argument("--num-prompts", type=int, default=4, help="of each set")
    parser.add_argument("--skip", type=int, default=0, help="prompts of each set, to tune on others than are reported")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", default=["auto"], help="the rules and SSD take the first")
    parser.add_argument("--fan-outs", type=int, nargs="+", default=[24])
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_args()
    if not (args.prompts or args.summaries or args.edits):
        parser.error("Give --prompts, --summaries or --edits.")

    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source))
    sets, contenders = read_sets(target, args), EXPERIMENTS[args.experiment](target, args)
    # The sets take turns, so that a scheduler cannot settle into one.
    turns = sorted((index, name) for name, prompts in sets.items() for index in range(len(prompts)))
    prompts = [sets[name][index] for index, name in turns]
    answers = dict(zip(contenders, decode(list(contenders.values()), prompts, args), strict=True))
    print_results(target, answers, [name for _, name in turns], args.temperature == 0)
    for name, decoder in contenders.items():
        for remote in (each for each in decoder.policy.proposers if isinstance(each, Recorded)):
            parts = [(r.num_rounds, r.num_hits, r.waited_seconds, r.miss_seconds) for r in remote.reports[1:]]
            total = SSDReport(*np.sum(parts, axis=0).tolist(), remote.report.failure)
            print(f"{name}: hit rate {total.hit_rate:.1%}, draft time hidden {total.hidden_share:.0%}; {total}")


if __name__ == "__main__":
    main()

"""Times the adaptive draft policy, prompt lookup, block verification or SSD against a simpler baseline.

python scripts/benchmarks/adaptive.py lengths --prompts question.jsonl gsm8k.jsonl --summaries dolly.jsonl

Speeds exclude the prefill, except in the column that says otherwise. adaptive_experiments.py defines the experiments.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from adaptive_experiments import EXPERIMENTS, Decoders, ExperimentSettings, RecordingSSDProposer
from benchmarking import format_estimate, print_table
from lockstep import DecodeRun, run_in_lockstep
from prompt_sets import read_edit_prompts, read_prompt_file, read_summary_prompts
from tqdm import tqdm

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.request_stats import RequestStats, request_stats
from specalign.decoding.sampling import SamplingParams
from specalign.evaluation.figures import accepted_length_gain, compute_figures
from specalign.evaluation.metrics import Estimate, is_looping
from specalign.evaluation.results import Figures
from specalign.evaluation.timing import benchmark_interleaved
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

_WARM_UP_TOKENS = 8  # in the warm-up's prompt, and in its answer


@dataclass(frozen=True)
class SetPrompt:
    """Holds a prompt, and the name of the prompt set that it comes from."""

    set_name: str
    token_ids: list[int]


def read_interleaved_prompts(target: ModelRunner, args: argparse.Namespace) -> list[SetPrompt]:
    """Reads every prompt set, and alternates between the sets so that the adaptive policy cannot tune itself to one."""
    sets = {path.stem: read_prompt_file(path, target) for path in args.prompts}
    if args.summaries:
        sets["summaries"] = read_summary_prompts(args.summaries, target)
    if args.edits:
        sets["edits"] = read_edit_prompts(args.edits, target)

    prompts = []
    for index in range(args.skip, args.skip + args.num_prompts):
        for set_name in sorted(sets):
            if index < len(sets[set_name]):
                prompts.append(SetPrompt(set_name, sets[set_name][index]))
    return prompts


def decode_in_lockstep(decoders: list[Decoder], request: Request) -> list[RequestOutput]:
    """Decodes one request with all the decoders, which take turns round by round."""
    runs = run_in_lockstep([DecodeRun(decoder, [request]) for decoder in decoders])
    return [run.outputs[0] for run in runs]


def decode_prompts(
    decoders: list[Decoder], prompts: list[list[int]], args: argparse.Namespace
) -> list[list[RequestOutput]]:
    """Decodes every prompt with every decoder after a warm-up, and returns the outputs by decoder, then by prompt."""
    source = decoders[0].target.source
    sampling = SamplingParams(args.temperature, repetition_penalty=default_repetition_penalty(source))

    if args.experiment == "ssd":
        # In lockstep, SSD's worker would prepare drafts during the other decoders' rounds. So alternate by prompt.
        return benchmark_interleaved(
            decoders, prompts, args.max_new_tokens, sampling, source.stop_ids, seed=0, title="decode"
        )

    warm_up_request = Request(prompts[0][-_WARM_UP_TOKENS:], _WARM_UP_TOKENS, sampling)
    decode_in_lockstep(decoders, warm_up_request)
    for decoder in decoders:
        decoder.policy.reset()

    outputs_by_prompt = []
    for prompt_index, prompt in enumerate(tqdm(prompts)):
        request = Request(prompt, args.max_new_tokens, sampling, source.stop_ids, seed=prompt_index)
        outputs_by_prompt.append(decode_in_lockstep(decoders, request))
    return [list(outputs) for outputs in zip(*outputs_by_prompt, strict=True)]


def print_results(
    target: ModelRunner, outputs_by_decoder: dict[str, list[RequestOutput]], prompts: list[SetPrompt], is_greedy: bool
) -> None:
    """Prints a row for each decoder, which compares it with the first decoder, and with `auto` if that ran."""
    baseline = next(iter(outputs_by_decoder))
    set_names = list(dict.fromkeys(prompt.set_name for prompt in prompts))
    stats = {name: [request_stats(output) for output in outputs] for name, outputs in outputs_by_decoder.items()}

    def stats_in_set(name: str, set_name: str) -> list[RequestStats]:
        return [answer for answer, prompt in zip(stats[name], prompts, strict=True) if prompt.set_name == set_name]

    rows = []
    for name, outputs in outputs_by_decoder.items():
        figures = compute_figures(stats[name], stats[baseline], is_greedy)
        figures_by_set = [
            compute_figures(stats_in_set(name, set_name), stats_in_set(baseline, set_name), is_greedy)
            for set_name in set_names
        ]
        looping_share = sum(is_looping(output.token_ids) for output in outputs) / len(outputs)

        speedup_over_auto = ""
        if "auto" in stats:
            speedup_over_auto = _format_speedup(compute_figures(stats[name], stats["auto"], is_greedy))

        rows.append(
            [
                name,
                f"{figures.tokens_per_second:.1f}",
                _format_speedup(figures),
                f"{figures.end_to_end_speedup:.3f}",
                speedup_over_auto,
                format_estimate(Estimate(figures.accepted_length, figures.accepted_length_interval)),
                format_estimate(accepted_length_gain(outputs, outputs_by_decoder[baseline])),
                *(f"{set_figures.speedup:.2f}" for set_figures in figures_by_set),
                f"{looping_share:.0%}",
                f"{figures.matches_plain:.0%}" if is_greedy else "",
            ]
        )

    header = [
        "decoder",
        "tokens/s",
        f"against {baseline}",
        "with the prefill",
        "against auto",
        "accepted length",
        "gain",
        *set_names,
        "looping",
        "equal answers",
    ]
    print_table(target.device, header, rows)


def print_ssd_reports(decoders: Decoders) -> None:
    """Prints the hit rate of each decoder that uses SSD, and the share of the drafting time that it hid."""
    for name, decoder in decoders.items():
        for proposer in decoder.policy.proposers:
            if isinstance(proposer, RecordingSSDProposer):
                report = proposer.total_report()
                print(f"{name}: hit rate {report.hit_rate:.1%}, draft time hidden {report.hidden_share:.0%}; {report}")


def _format_speedup(figures: Figures) -> str:
    return format_estimate(Estimate(figures.speedup, figures.speedup_interval), digits=3)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--prompts", type=Path, nargs="+", default=[], help="one file for each set of prompts")
    parser.add_argument("--summaries", type=Path, help="a file whose long requests for a summary become a set")
    parser.add_argument("--edits", type=Path, help="HumanEval.jsonl, whose solutions become requests for an edit")
    parser.add_argument("--num-prompts", type=int, default=4, help="prompts to use from each set")
    parser.add_argument("--skip", type=int, default=0, help="prompts to skip in each set, to tune on unreported ones")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", default=["auto"], help="draft shapes; `rules` and SSD use the first")
    parser.add_argument("--fan-outs", type=int, nargs="+", default=[24], help="outcomes that SSD prepares drafts for")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-new-tokens", type=int, default=96)

    args = parser.parse_args()
    if not (args.prompts or args.summaries or args.edits):
        parser.error("Give --prompts, --summaries or --edits.")
    return args


def main() -> None:
    args = parse_args()
    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source))
    prompts = read_interleaved_prompts(target, args)

    build_decoders = EXPERIMENTS[args.experiment]
    decoders = build_decoders(target, ExperimentSettings(args.drafter, shapes=args.shapes, fan_outs=args.fan_outs))

    outputs = decode_prompts(list(decoders.values()), [prompt.token_ids for prompt in prompts], args)
    outputs_by_decoder = dict(zip(decoders, outputs, strict=True))

    print_results(target, outputs_by_decoder, prompts, is_greedy=args.temperature == 0)
    print_ssd_reports(decoders)


if __name__ == "__main__":
    main()

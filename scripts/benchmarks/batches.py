"""Times greedy decoding in batches: `generate_plain` at large sizes, and `auto` against plain decoding at small ones.

python scripts/benchmarks/batches.py --drafter runs/default/export/eagle runs/default/export/dspark

Everything runs in one process, and whatever is compared takes turns on the same prompts.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from benchmarking import format_estimate, format_matches, print_table, time_call, with_own_cache
from prompt_sets import read_prompt_file
from tqdm import tqdm

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.generate import generate_plain
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import Estimate, bootstrap
from specalign.evaluation.sweep import sweep
from specalign.evaluation.timing import rotated_order, without_captures
from specalign.evaluation.workload import Candidate, Workload
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

BUNDLED_PROMPTS = Path(__file__).parents[2] / "data" / "prompts.jsonl"

_WARM_UP_TOKENS = 4  # in each prompt of the warm-up, and in its answer


class PlainGeneration:
    """Times `generate_plain` at one batch size, with a KV cache that no other size has enlarged."""

    def __init__(self, target: ModelRunner, batch_size: int) -> None:
        self.batch_size = batch_size
        self.answers: list[list[int]] = []  # of the latest run

        # Each of these has one entry for each timed run.
        self.token_counts: list[int] = []
        self.milliseconds: list[float] = []
        self.decode_milliseconds: list[float] = []

        self._decoder = Decoder(with_own_cache(target))
        self._prefill_seconds = 0.0

    def generate(self, requests: Sequence[Request]) -> None:
        outputs = dict(generate_plain(self._decoder.target, requests, self.batch_size, decoder=self._decoder))
        self.answers = [outputs[index].token_ids for index in range(len(requests))]
        self._prefill_seconds = sum(output.prefill_seconds for output in outputs.values())

    def time(self, requests: Sequence[Request]) -> None:
        """Answers the requests, and records the time."""
        generate = partial(self.generate, requests)
        seconds = without_captures(partial(time_call, generate, self._decoder.target.device))

        self.token_counts.append(sum(len(answer) for answer in self.answers))
        self.milliseconds.append(1e3 * seconds)
        self.decode_milliseconds.append(1e3 * (seconds - self._prefill_seconds))


def compare_generate_sizes(target: ModelRunner, workload: Workload, batch_sizes: list[int], repeats: int) -> None:
    """Prints the milliseconds a token of each batch size, with intervals over the repeats."""
    sampling = workload.sampling
    requests = [Request(prompt, workload.max_new_tokens, sampling, workload.stop_ids) for prompt in workload.prompts]
    warm_up = [Request(prompt[-_WARM_UP_TOKENS:], _WARM_UP_TOKENS, sampling) for prompt in workload.prompts]

    generations = [PlainGeneration(target, batch_size) for batch_size in batch_sizes]
    for generation in generations:
        generation.generate(warm_up[: generation.batch_size])
    for repeat in tqdm(range(repeats), desc="generate_plain"):
        for index in rotated_order(len(generations), first=repeat):
            generations[index].time(requests)

    first = generations[0]
    rows = []
    for generation in generations:
        time_ratio = bootstrap(
            lambda time, tokens, first_time, first_tokens: (time / tokens) / (first_time / first_tokens),
            generation.milliseconds,
            generation.token_counts,
            first.milliseconds,
            first.token_counts,
        )
        rows.append(
            [
                generation.batch_size,
                format_estimate(bootstrap(np.divide, generation.milliseconds, generation.token_counts)),
                format_estimate(bootstrap(np.divide, generation.decode_milliseconds, generation.token_counts)),
                format_estimate(time_ratio, digits=3),
                format_matches(generation.answers, first.answers),
            ]
        )

    header = [
        "generate_plain's batch",
        "ms a token [95%]",
        "without the prefills",
        "time over the first's",
        "equal answers",
    ]
    print_table(target.device, header, rows)


def compare_auto_with_plain(
    target: ModelRunner, workload: Workload, drafters: list[str], batch_sizes: list[int]
) -> None:
    """Prints each drafter's speed against plain decoding at the same batch size, with intervals over the batches."""
    rows = []
    for name in drafters:
        stored = StoredDrafter.find(name)
        candidate = Candidate(name, stored.method, stored.step, stored.load, shapes=[AUTO])
        results = sweep(target, candidate, [AUTO], workload, batch_sizes, context_lengths=[])

        # At each batch size, the result of plain decoding comes before the drafter's.
        for plain, auto in zip(results[::2], results[1::2], strict=True):
            rows.append(
                [
                    name,
                    auto.batch_size,
                    format_estimate(Estimate(plain.tokens_per_second), digits=1),
                    format_estimate(Estimate(auto.tokens_per_second), digits=1),
                    format_estimate(Estimate(auto.speedup, auto.speedup_interval), digits=3),
                    format_estimate(Estimate(auto.end_to_end_speedup, auto.end_to_end_speedup_interval), digits=3),
                    f"{auto.accepted_length:.2f}",
                    f"{auto.matches_plain:.0%}",
                ]
            )

    header = [
        "drafter",
        "batch",
        "plain, tokens/s",
        "auto, tokens/s",
        "ratio [95%]",
        "with the prefill",
        "accepted length",
        "equal batches",
    ]
    print_table(target.device, header, rows)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", nargs="+", action="extend", default=[], help="folders or Hub ids")
    parser.add_argument("--layer-kernel", default="auto")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="for the drafters")
    parser.add_argument("--num-prompts", type=int, default=32, help="for the drafters, at each batch size")
    parser.add_argument("--generate-batch-sizes", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--generate-prompts", type=int, default=128)
    parser.add_argument("--generate-repeats", type=int, default=4, help="runs at each size; 0 skips generate_plain")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source, layers=args.layer_kernel))
    print(Decoder(target).kernel_path)

    def make_workload(num_prompts: int) -> Workload:
        return Workload(
            dataset=args.prompts.stem,
            prompts=read_prompt_file(args.prompts, target, limit=num_prompts),
            max_new_tokens=args.max_new_tokens,
            sampling=SamplingParams(repetition_penalty=default_repetition_penalty(source)),
            stop_ids=source.stop_ids,
            seed=0,
        )

    if args.generate_repeats:
        workload = make_workload(args.generate_prompts)
        compare_generate_sizes(target, workload, args.generate_batch_sizes, args.generate_repeats)
    if args.drafter:
        compare_auto_with_plain(target, make_workload(args.num_prompts), args.drafter, args.batch_sizes)


if __name__ == "__main__":
    main()

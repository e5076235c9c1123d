"""Times greedy decoding in batches on a CPU: plain at large sizes, and `auto` against plain decoding at small ones.

python scripts/benchmarks/batches.py --prompts question.jsonl --drafter runs/default/export/eagle

Everything runs in one process, and whatever is compared takes turns round by round, on the same prompts.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from benchmarking import CPU, format_estimate, format_matches, print_table, with_own_cache
from lockstep import DecodeRun, run_in_lockstep
from prompt_sets import read_prompt_file
from tqdm import tqdm

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import AUTO
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.figures import speed_ratio
from specalign.evaluation.metrics import Acceptance, bootstrap
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

_WARM_UP_TOKENS = 4  # in each prompt of the warm-up, and in its answer


def warm_up(decoder: Decoder, requests: Sequence[Request]) -> None:
    """Decodes one short batch, and makes the draft policy forget it."""
    short = [Request(request.prompt[-_WARM_UP_TOKENS:], _WARM_UP_TOKENS, request.sampling) for request in requests]
    decoder.decode_all(short, batch_size=len(short))
    decoder.policy.reset()


def format_speed_ratio(runs: Sequence[DecodeRun], baselines: Sequence[DecodeRun], with_prefill: bool) -> str:
    """Formats the speed of `runs` over that of `baselines`, with an interval over their pairs."""
    columns: list[Sequence[float]] = []
    for side in (runs, baselines):
        columns.append([run.num_tokens if with_prefill else run.num_decoded for run in side])
        columns.append([run.seconds if with_prefill else run.decode_seconds for run in side])
    return format_estimate(bootstrap(speed_ratio, *columns), digits=3)


def format_decode_speed(runs: Sequence[DecodeRun]) -> str:
    return f"{sum(run.num_decoded for run in runs) / sum(run.decode_seconds for run in runs):.1f}"


def compare_generate_sizes(target: ModelRunner, requests: list[Request], batch_sizes: list[int], repeats: int) -> None:
    """Prints the milliseconds a token of each batch size, with intervals over the repeats."""
    # This is the order in which `stage=generate` answers them.
    requests = sorted(requests, key=lambda request: -len(request.prompt))
    decoders = {batch_size: Decoder(with_own_cache(target)) for batch_size in batch_sizes}
    for batch_size, decoder in decoders.items():
        warm_up(decoder, requests[:batch_size])

    runs_by_repeat = []
    for _ in tqdm(range(repeats), desc="plain"):
        runs_by_repeat.append(run_in_lockstep([DecodeRun(each, requests, size) for size, each in decoders.items()]))
    runs_by_size = list(zip(*runs_by_repeat, strict=True))

    rows = []
    for batch_size, runs in zip(decoders, runs_by_size, strict=True):
        milliseconds = [1e3 * run.seconds for run in runs]
        rows.append(
            [
                batch_size,
                format_estimate(bootstrap(np.divide, milliseconds, [run.num_tokens for run in runs])),
                format_speed_ratio(runs, runs_by_size[0], with_prefill=True),
                format_speed_ratio(runs, runs_by_size[0], with_prefill=False),
                format_matches(runs[0].answers, runs_by_size[0][0].answers),
            ]
        )

    header = ["batch", "ms a token [95%]", "speed over the first's", "without the prefills", "equal answers"]
    print_table(CPU, header, rows)


def measure_auto(plain: Decoder, auto: Decoder, requests: list[Request], batch_size: int) -> list[object]:
    """Decodes the requests as full batches with both decoders, and returns the cells of the table's row."""
    batches = [requests[start : start + batch_size] for start in range(0, len(requests) - batch_size + 1, batch_size)]
    for decoder in (plain, auto):
        warm_up(decoder, batches[0])

    plain_runs = []
    auto_runs = []
    for batch in tqdm(batches, desc=f"batches of {batch_size}"):
        plain_runs.append(DecodeRun(plain, batch, batch_size))
        auto_runs.append(DecodeRun(auto, batch, batch_size))
        run_in_lockstep([plain_runs[-1], auto_runs[-1]])

    rounds = [each for run in auto_runs for output in run.outputs for each in output.rounds]
    return [
        batch_size,
        format_decode_speed(plain_runs),
        format_decode_speed(auto_runs),
        format_speed_ratio(auto_runs, plain_runs, with_prefill=False),
        format_speed_ratio(auto_runs, plain_runs, with_prefill=True),
        f"{Acceptance.of(rounds).accepted_length:.2f}",
        format_matches([run.answers for run in auto_runs], [run.answers for run in plain_runs]),
    ]


def compare_auto_with_plain(
    target: ModelRunner, requests: list[Request], drafters: list[str], batch_sizes: list[int]
) -> None:
    """Prints each drafter's speed against plain decoding at the same batch size, with intervals over the batches."""
    plain = Decoder(with_own_cache(target))

    rows = []
    for name in drafters:
        auto = Decoder(target, StoredDrafter.find(name).load(target), AUTO)
        rows += [[name, *measure_auto(plain, auto, requests, batch_size)] for batch_size in batch_sizes]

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
    print_table(CPU, header, rows)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", nargs="+", action="extend", default=[], help="folders or Hub ids")
    parser.add_argument("--layer-kernel", default="auto")
    parser.add_argument("--prompts", type=Path, required=True, help="prompts that no drafter was trained on")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="for the drafters")
    parser.add_argument("--num-prompts", type=int, default=32, help="for the drafters, at each batch size")
    parser.add_argument("--generate-batch-sizes", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--generate-prompts", type=int, default=128)
    parser.add_argument("--generate-repeats", type=int, default=4, help="runs at each size; 0 skips these sizes")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source, device="cpu", layers=args.layer_kernel))
    print(Decoder(target).kernel_path)

    sampling = SamplingParams(repetition_penalty=default_repetition_penalty(source))

    def make_requests(count: int) -> list[Request]:
        prompts = read_prompt_file(args.prompts, target, limit=count)
        return [Request(prompt, args.max_new_tokens, sampling, source.stop_ids) for prompt in prompts]

    if args.generate_repeats:
        requests = make_requests(args.generate_prompts)
        compare_generate_sizes(target, requests, args.generate_batch_sizes, args.generate_repeats)
    if args.drafter:
        compare_auto_with_plain(target, make_requests(args.num_prompts), args.drafter, args.batch_sizes)


if __name__ == "__main__":
    main()

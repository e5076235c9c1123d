"""Times decoding, `generate`, training and the kernels on random weights in the shape of Llama-3.1-8B, in one table.

No GPU has run this yet. It downloads nothing, and needs torch, transformers, peft, Triton and numpy.

A random draft is never accepted, so the table gives the cost of a round and no speedup, and `auto` soon stops drafting.
A row's limit is the best that the measured bandwidth and FLOP/s allow. No time includes a capture or a compilation.
A row that fails shows its error, and makes the exit status 1. A missed goal does not.
"""

import argparse
import gc
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
from benchmarking import CPU, format_table
from fused_kernels import make_cases
from gpu_measurements import EAGLE_CHAIN, Bench, Measurement
from random_models import MODEL_SIZES

from specalign.decoding.shapes import AUTO, DraftShape
from specalign.utils.errors import first_line
from specalign.utils.machine import describe_hardware, describe_software

# gpu.sh adds rows to this table, so it too knows the number of columns.
_HEADER = ["", "measured", "limit", "goal", "note"]

_EAGLE_TREE = DraftShape.parse("tree:16x4")
_DRAFT_MODEL_CHAIN = DraftShape.chain(3)


def list_rows(bench: Bench) -> dict[str, Callable[[], Measurement]]:
    """Returns the function that measures each row, by the row's name."""
    scale = bench.scale
    rows: dict[str, Callable[[], Measurement]] = {
        "memory bandwidth": bench.bandwidth,
        "a large matrix product": bench.matmul_speed,
    }

    for batch_size in (1, 8, 32, 128):
        rows[f"plain step, batch {batch_size}"] = partial(bench.plain_step, batch_size)
    rows[f"plain step, batch 1, context {scale.long_context:,}"] = partial(bench.plain_step, 1, scale.long_context)
    rows["plain step, batch 1, no graphs"] = partial(bench.plain_step, 1, has_graphs=False)

    for shape in (EAGLE_CHAIN, _EAGLE_TREE, AUTO):
        for batch_size in (1, 8, 32):
            rows[f"EAGLE-3 round, {shape}, batch {batch_size}"] = partial(bench.eagle_round, shape, batch_size)
    eager_round = partial(bench.eagle_round, EAGLE_CHAIN, batch_size=1, has_graphs=False)
    rows[f"EAGLE-3 round, {EAGLE_CHAIN}, batch 1, no graphs"] = eager_round

    length = scale.prompt_length + scale.answer_length
    rows[f"generate, {scale.generate_batch_size} sequences of about {length} tokens at a time"] = bench.generate
    rows["EAGLE-3 training step, hidden states in memory"] = partial(bench.training_step, runs_target=False)
    rows["EAGLE-3 training step, with the target's pass"] = partial(bench.training_step, runs_target=True)
    rows[f"draft model round, {_DRAFT_MODEL_CHAIN}, batch 1"] = partial(bench.draft_model_round, _DRAFT_MODEL_CHAIN)

    attention_cases = [(1, 1, scale.long_context), (scale.generate_batch_size // 4, 1 + EAGLE_CHAIN.depth, length)]
    for batch_size, num_queries, context in attention_cases:
        name = f"attention kernel, batch {batch_size}, queries {num_queries}, context {context:,}"
        rows[name] = partial(bench.attention, batch_size, num_queries, context)

    # Only the names are needed here, and they do not depend on the vocabulary.
    for name in make_cases(scale.loss_tokens, vocab_size=2, device=CPU):
        rows[f"fused kernel: {name}"] = partial(bench.fused_kernel, name)
    return rows


def format_measurement(measurement: Measurement) -> list[str]:
    """Returns a row's cells, without its name."""

    def with_unit(value: float | None) -> str:
        if value is None:
            return ""
        digits = 0 if value >= 100 else 2
        return f"{value:,.{digits}f} {measurement.unit}"

    goal = with_unit(measurement.goal)
    if goal:
        goal += ", met" if measurement.meets_goal else ", missed"
    return [with_unit(measurement.value), with_unit(measurement.limit), goal, measurement.note]


def format_failure(reason: str) -> list[str]:
    return ["FAILED", "", "", reason.replace("|", "/")]


def format_report(bench: Bench, cells_by_row: dict[str, list[str]]) -> str:
    """Describes the machine, and ends with the table."""
    versions = describe_software() | {"triton": triton.__version__, "numpy": np.__version__, "cuda": torch.version.cuda}
    lines = [
        f"- Device: {describe_hardware(bench.device)['device']}",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}",
        f"- Kernels: {bench.kernel_path or 'unknown, since no plain step has run'}",
        "",
        format_table(_HEADER, [[name, *cells] for name, cells in cells_by_row.items()]),
    ]
    return "\n".join(lines) + "\n"


def free_memory(bench: Bench) -> None:
    bench.release_caches()
    gc.collect()
    # After some errors every call to CUDA fails. The later rows then report that themselves.
    with suppress(RuntimeError):
        torch.cuda.empty_cache()


def measure_rows(bench: Bench, report_file: Path) -> bool:
    """Measures every row, and returns whether all succeeded.

    The report is written before each row, so that a process that is killed leaves the rows that it had finished.
    """
    rows = list_rows(bench)
    cells_by_row = {name: ["not run", "", "", ""] for name in rows}

    has_succeeded = True
    for name, measure in rows.items():
        print(f"Measuring: {name}", file=sys.stderr, flush=True)
        cells_by_row[name] = format_failure("the process ended during this row")
        report_file.write_text(format_report(bench, cells_by_row))
        try:
            cells_by_row[name] = format_measurement(measure())
        except Exception as error:  # from the package, a compiler or the driver
            traceback.print_exc()
            cells_by_row[name] = format_failure(f"{type(error).__name__}: {first_line(error)}")
            has_succeeded = False
        free_memory(bench)

    report_file.write_text(format_report(bench, cells_by_row))
    return has_succeeded


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1, and its times are meaningless")
    parser.add_argument("--target", default="8b", choices=MODEL_SIZES, help="tiny also shortens every row")
    parser.add_argument("--draft", default="1b", choices=MODEL_SIZES)
    parser.add_argument("--layer-kernel", default="auto")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="in the rows that time a step or a round")
    parser.add_argument("--report", type=Path, help="write the report to this file as it grows, and do not print it")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            Path(folder),
            args.device,
            target_size=args.target,
            draft_size=args.draft,
            layer_kernel=args.layer_kernel,
            max_new_tokens=args.max_new_tokens,
        )
        report_file = args.report or Path(folder) / "report.md"
        has_succeeded = measure_rows(bench, report_file)
        if not args.report:
            print(report_file.read_text(), end="")
    sys.exit(0 if has_succeeded else 1)


if __name__ == "__main__":
    main()

"""Times the linear layers of one forward pass at several numbers of tokens, against the time to read their weights."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
from benchmarking import count_weights_per_pass, measure_bandwidth, print_table, time_call

from specalign.target.placement import Placement, stored_dtype
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


def make_linear_pass(target: ModelRunner, num_tokens: int) -> Callable[[], None]:
    """Returns a function that runs each of the target's linear layers once, on random inputs."""
    # The native kernel's layers are not `nn.Linear`, but they have its `in_features`.
    layers: list[Any] = [module for module in target.model.modules() if hasattr(module, "in_features")]
    widths = {layer.in_features for layer in layers}
    inputs = {width: torch.randn(num_tokens, width).to(target.device, target.placement.dtype) for width in widths}

    def run_layers() -> None:
        for layer in layers:
            layer(inputs[layer.in_features])

    return run_layers


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--linear-kernel", default="auto")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 6, 8, 32], help="tokens in each pass")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()

    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source, linear=args.linear_kernel))
    weight_bytes = count_weights_per_pass(target) * stored_dtype(source).itemsize
    passes = [make_linear_pass(target, num_tokens) for num_tokens in args.tokens]

    # Each repeat measures everything once, so that a change in the machine's speed affects all figures alike.
    read_seconds = []
    seconds_by_pass: list[list[float]] = [[] for _ in passes]
    for _ in range(args.repeats):
        read_seconds.append(weight_bytes / measure_bandwidth(target.device))
        for run_pass, pass_seconds in zip(passes, seconds_by_pass, strict=True):
            pass_seconds.append(time_call(run_pass, target.device))

    medians = [statistics.median(pass_seconds) for pass_seconds in seconds_by_pass]
    rows = []
    for num_tokens, median in zip(args.tokens, medians, strict=True):
        rows.append([num_tokens, f"{1e3 * median:.0f}", f"{median / medians[0]:.2f}"])
    print_table(target.device, ["tokens", "median ms", "against the first"], rows)

    min_seconds = statistics.median(read_seconds)
    gigabytes = weight_bytes / 1e9
    print(f"Linear layers: {target.placement.linear}")
    print(f"Limit: {1e3 * min_seconds:.0f} ms, to read {gigabytes:.2f} GB at {gigabytes / min_seconds:.1f} GB/s")


if __name__ == "__main__":
    main()

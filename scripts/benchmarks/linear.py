"""The matrix products of one pass, by the number of tokens in it, beside the time to read their weights."""

import argparse
import statistics
from functools import partial

import torch
from benchmarking import bandwidth, print_table, seconds, weights_read

from specalign.target.placement import Placement, stored_dtype
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--linear-kernel", default="auto")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 6, 8, 32])
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()

    source = ModelSource.find(args.target)
    target = ModelRunner.load(source, Placement.choose(source, linear=args.linear_kernel))
    layers, device = [module for module in target.model.modules() if hasattr(module, "in_features")], target.device
    num_bytes, options = weights_read(target) * stored_dtype(source).itemsize, (device, target.placement.dtype)

    def products(inputs: dict[int, torch.Tensor]) -> None:
        for layer in layers:
            layer(inputs[layer.in_features])

    widths = {layer.in_features for layer in layers}
    passes = [partial(products, {w: torch.randn(count, w).to(*options) for w in widths}) for count in args.tokens]
    turns = [[num_bytes / bandwidth(device), *(seconds(run, device) for run in passes)] for _ in range(args.repeats)]
    limit, *times = (statistics.median(column) for column in zip(*turns, strict=True))
    lines = [
        [count, f"{1e3 * time:.0f}", f"{time / times[0]:.2f}"] for count, time in zip(args.tokens, times, strict=True)
    ]
    print_table(device, ["tokens", "median ms", "against the first"], lines)
    print(f"Linear layers: {target.placement.linear}")
    print(f"Limit: {1e3 * limit:.0f} ms, to read {num_bytes / 1e9:.2f} GB at {num_bytes / limit / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()

"""Times functions, measures the hardware's limits, and prints tables, for all the benchmarks.

The GPU benchmarks import this module, so it must not need Hydra or datasets.
"""

import copy
import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from specalign.evaluation.metrics import Estimate
from specalign.kernels.arena import Arena
from specalign.kernels.linear import PanelLinear
from specalign.kernels.native import NativeKernel, build, load_native
from specalign.target.cache import SlotCache
from specalign.target.runner import ModelRunner
from specalign.target.sizes import WeightCounts, count_weights
from specalign.utils.machine import describe_hardware, describe_software

CPU = torch.device("cpu")

_BUFFER_BYTES = 1 << 30  # read to measure the bandwidth; far larger than any cache
_READS_PER_LOOP = 2
_STREAM_COUNTS = (1, 2, 4, 8)  # how many parts of the buffer each thread reads at once

# The matrix product that measures FLOP/s.
_MATMUL_TOKENS = 1024
_MATMUL_IN_FEATURES = 1024
_MATMUL_OUT_FEATURES = 2048


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Calls `function` once, and returns the seconds until the device has finished its work."""
    _synchronize(device)
    start_time = time.perf_counter()
    function()
    _synchronize(device)
    return time.perf_counter() - start_time


def measure_bandwidth(device: torch.device) -> float:
    """Measures the bytes read from memory in a second, by the fastest of several loops.

    The bandwidth of a shared machine varies, so call this again beside each timing.
    """
    loops = _memory_read_loops(device) * _READS_PER_LOOP
    return _BUFFER_BYTES / min(time_call(loop, device) for loop in loops)


def measure_cpu_flops() -> float:
    """Measures the FLOP/s of a large fp32 matrix product, by the faster of PyTorch's kernel and the native one."""
    num_operations = 2 * _MATMUL_TOKENS * _MATMUL_IN_FEATURES * _MATMUL_OUT_FEATURES
    return num_operations / min(time_call(matmul, CPU) for matmul in _matmuls())


def count_head_weights(counts: WeightCounts) -> int:
    """Returns the size of the LM head, which is that of the embedding if the two are tied."""
    return counts.head or counts.embedding


def count_weights_per_pass(model: ModelRunner) -> int:
    """Counts the weights that one forward pass reads: those of the layers and of the LM head."""
    counts = count_weights(model.source)
    return counts.layers + count_head_weights(counts)


def with_own_cache(model: ModelRunner) -> ModelRunner:
    """Returns a runner that shares the weights but not the KV cache, so that two decoders can alternate rounds."""
    # Reading the capture compiles the layers. That must happen before the copy, or each copy would do it again.
    _ = model.capture

    runner = copy.copy(model)
    runner.cache = SlotCache(model.device)
    runner.cache.needs_finite_padding = model.cache.needs_finite_padding
    return runner


def format_estimate(estimate: Estimate, digits: int = 2) -> str:
    """Formats a figure as "value [low, high]", leaving out whatever is missing."""
    if estimate.value is None:
        return ""
    text = f"{estimate.value:.{digits}f}"
    if not estimate.interval:
        return text
    low, high = estimate.interval
    return f"{text} [{low:.{digits}f}, {high:.{digits}f}]"


def format_matches(actual: Sequence[object], expected: Sequence[object]) -> str:
    """Formats how many items equal the expected ones, as "3 of 4"."""
    num_equal = sum(item == expected_item for item, expected_item in zip(actual, expected, strict=True))
    return f"{num_equal} of {len(expected)}"


def format_gflops(flops: float) -> str:
    return f"{flops / 1e9:.0f} GFLOP/s"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    alignment = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, alignment, *rows))


def print_table(device: torch.device, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints the hardware and the software versions, and then a Markdown table."""
    print(describe_hardware(device))
    print(describe_software())
    print(format_table(header, rows))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _memory_read_loops(device: torch.device) -> list[Callable[[], object]]:
    """Allocates a buffer, and returns functions that each read all of it."""
    num_floats = _BUFFER_BYTES // torch.float32.itemsize
    if device.type == "cuda":
        return [torch.ones(num_floats, device=device).sum]

    buffer = Arena().empty((num_floats,), torch.float32).fill_(1)
    read_memory = build(Path(__file__).with_name("read_memory.c"), "-fopenmp").read_memory
    read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64]

    # `buffer.sum` also keeps the buffer alive for the C loops, which hold only its address.
    loops: list[Callable[[], object]] = [buffer.sum]
    num_threads = torch.get_num_threads()
    for num_streams in _STREAM_COUNTS:
        loops.append(functools.partial(read_memory, buffer.data_ptr(), _BUFFER_BYTES, num_streams, num_threads))
    return loops


@functools.cache
def _matmuls() -> list[Callable[[], object]]:
    """Returns functions that compute the same matrix product, one for each available kernel."""
    inputs = torch.randn(_MATMUL_TOKENS, _MATMUL_IN_FEATURES)
    weight = torch.randn(_MATMUL_OUT_FEATURES, _MATMUL_IN_FEATURES).bfloat16().float()
    matmuls: list[Callable[[], object]] = [lambda: inputs @ weight.T]

    kernel = load_native()
    if isinstance(kernel, NativeKernel):
        native_linear = PanelLinear(weight, bias=None, kernel=kernel)
        matmuls.append(functools.partial(native_linear, inputs))
    return matmuls

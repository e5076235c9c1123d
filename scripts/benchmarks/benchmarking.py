"""What the benchmarks share: the hardware's limits, and fair turns. Needs no Hydra or datasets."""

import ctypes
import functools
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from specalign.kernels.arena import Arena
from specalign.kernels.linear import PanelLinear
from specalign.kernels.native import NativeKernel, build, load_native
from specalign.target.runner import ModelRunner
from specalign.target.sizes import count_weights
from specalign.utils.machine import describe_hardware, describe_software

_PROBE_BYTES = 1 << 30  # far beyond any cache
_TURN_SECONDS = 1.0


def seconds(function: Callable[[], object], device: torch.device) -> float:
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - started


@functools.cache
def _readers(device: torch.device) -> list[Callable[[], object]]:
    if device.type == "cuda":
        return [torch.ones(_PROBE_BYTES // 4, device=device).sum]
    probe = Arena().empty((_PROBE_BYTES // 4,), torch.float32).fill_(1)
    read = build(Path(__file__).with_name("read_memory.c")).read_memory
    read.argtypes = [ctypes.c_void_p] + [ctypes.c_int64] * 3
    native = functools.partial(read, probe.data_ptr(), _PROBE_BYTES)
    return [probe.sum, *(functools.partial(native, streams, torch.get_num_threads()) for streams in (1, 2, 4, 8))]


def bandwidth(device: torch.device) -> float:
    """Bytes read a second, by the fastest of several loops. A shared machine's changes, so measure it at every turn."""
    return _PROBE_BYTES / min(seconds(read, device) for read in _readers(device) * 2)


@functools.cache
def _products() -> list[Callable[[], object]]:
    x, weight, kernel = torch.randn(1024, 1024), torch.randn(2048, 1024).bfloat16().float(), load_native()
    native = [functools.partial(PanelLinear(weight, None, kernel), x)] if isinstance(kernel, NativeKernel) else []
    return [lambda: x @ weight.T, *native]


def cpu_flops() -> float:
    """Operations a second in a large fp32 matrix product, by the faster of PyTorch's kernel and ours."""
    return 2 * 1024 * 1024 * 2048 / min(seconds(product, torch.device("cpu")) for product in _products())


def weights_read(model: ModelRunner) -> int:
    """The number of weights in one pass: all but the embedding's, unless the head shares them."""
    counts = count_weights(model.source)
    return counts.layers + (counts.head or counts.embedding)


def print_table(device: torch.device, header: Sequence[str], lines: Sequence[Sequence[object]]) -> None:
    print(describe_hardware(device), describe_software(), sep="\n")
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *lines):
        print(f"| {' | '.join(map(str, cells))} |")


class Finish(NamedTuple):
    result: Any
    seconds: float
    flops: float  # the mean `cpu_flops` until then: a slow contender ends alone, on a machine that may have changed

    @property
    def machine(self) -> str:
        return f"{self.flops / 1e9:.0f} GFLOP/s"


def share_machine(setups: dict[str, Callable[[], Callable[[], Any]]]) -> dict[str, Finish]:
    """Runs each contender to its end.

    Long jobs cannot take turns by prompt, so each gets a process, and only one at a time is let run, for a second.
    A setup, which must pickle, is not timed; the function that it returns is.
    """
    context, running, spent, results, flops = multiprocessing.get_context("spawn"), {}, {}, {}, []
    try:
        for name, setup in setups.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_contend, args=(setup, theirs))
            process.start()
            theirs.close()
            running[name], spent[name] = (process, ours), 0.0
            ours.recv()
            os.kill(process.pid, signal.SIGSTOP)
            ours.send("go")
        while running:
            flops.append(cpu_flops())
            for name, (process, pipe) in list(running.items()):
                started = time.perf_counter()
                os.kill(process.pid, signal.SIGCONT)
                is_done = pipe.poll(_TURN_SECONDS)
                spent[name] += time.perf_counter() - started
                if is_done:
                    results[name] = Finish(pipe.recv(), spent[name], statistics.mean(flops))
                    process.join()
                    del running[name]
                else:
                    os.kill(process.pid, signal.SIGSTOP)
    finally:
        for process, _ in running.values():
            process.kill()
    return {name: results[name] for name in setups}


def _contend(setup: Callable[[], Callable[[], Any]], pipe: Connection) -> None:
    work = setup()
    pipe.send("ready")
    pipe.recv()
    pipe.send(work())

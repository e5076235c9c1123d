"""Captures functions of tensors as CUDA graphs, and replays them. No GPU has run this code."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from specalign.utils.errors import UserError, first_line

Tensors = tuple[Tensor, ...]

BoundFunction = Callable[[], Tensors]
"""A function whose input tensors are already fixed."""

Capture = Callable[[BoundFunction], tuple[Tensors, BoundFunction]]
"""Executes a function exactly once. Returns its outputs, and a function that replays its kernels on the same memory."""

# The adaptive draft policy verifies chains and trees of about thirty sizes each, and every size needs a graph.
_MAX_GRAPHS = 128


@dataclass(frozen=True)
class _CapturedGraph:
    """Holds one graph, with the static tensors that it reads its inputs from."""

    static_inputs: list[Tensor]
    replay: BoundFunction


class Graphs:
    """Caches one graph for each function and each signature of its arguments, and evicts the least recently used."""

    # Counts every capture in this process, so that a timer can tell whether its measurement included one.
    num_captures: ClassVar[int] = 0

    def __init__(self, capture: Capture | None) -> None:
        """If `capture` is None, nothing is captured, and `run` simply calls the function."""
        self._capture = capture
        self._graphs: dict[Any, _CapturedGraph] = {}  # the least recently used comes first

    def run(self, function: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """Returns `function(*arguments)`, by replaying its graph. The first call with a signature captures the graph.

        The signature is each tensor's shape and dtype, and every other argument's value. Anything else that `function`
        reads on the host must be the same in every call.
        """
        if self._capture is None:
            return function(*arguments)

        key = (function, *map(_signature, arguments))
        graph = self._graphs.pop(key, None)
        if graph is None:
            static_arguments = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
            outputs, replay = self._capture(lambda: function(*static_arguments))
            Graphs.num_captures += 1
            self._store(key, _CapturedGraph(_tensors_among(static_arguments), replay))
        else:
            self._store(key, graph)
            for static_input, new_input in zip(graph.static_inputs, _tensors_among(arguments), strict=True):
                static_input.copy_(new_input)
            outputs = graph.replay()

        # The next replay overwrites the outputs.
        return tuple(output.clone() for output in outputs)

    def clear(self) -> None:
        """Drops every graph, as is needed when a tensor that they read has been reallocated."""
        self._graphs.clear()

    def _store(self, key: Any, graph: _CapturedGraph) -> None:
        """Stores a graph as the most recently used."""
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            oldest_key = next(iter(self._graphs))
            del self._graphs[oldest_key]


def _signature(argument: Any) -> Any:
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument


def _tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def choose_capture(device: torch.device) -> Capture:
    """Returns the way to capture a function on this device. Only CUDA has real graphs."""
    return _CudaCapture(device) if device.type == "cuda" else _eager_capture


def _eager_capture(function: BoundFunction) -> tuple[Tensors, BoundFunction]:
    """Captures nothing: a replay calls the function again, on the same static inputs."""
    return function(), function


class _CudaCapture:
    """Captures CUDA graphs that share one memory pool.

    Sharing is safe, because the graphs run one at a time and their outputs are copied.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None  # the later graphs use its memory pool

    def __call__(self, function: BoundFunction) -> tuple[Tensors, BoundFunction]:
        device = self._stream.device
        graph = torch.cuda.CUDAGraph()

        # A capture executes nothing, so this eager run gives the outputs. It also triggers any compiling and
        # autotuning, which are not allowed during a capture.
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            eager_outputs = function()
        torch.cuda.synchronize(device)

        pool = None if self._first_graph is None else self._first_graph.pool()
        # "thread_local" lets other threads, such as NCCL's watchdog, go on calling CUDA.
        capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.device(device), _isolated_from_other_graphs(), capturing, _raising_on_sync():
                static_outputs = function()
        except RuntimeError as error:
            raise UserError(f"A CUDA graph failed: {first_line(error)}. Set target.layer_kernel=stock.") from error
        if self._first_graph is None:
            self._first_graph = graph

        def replay() -> Tensors:
            graph.replay()
            return static_outputs

        return eager_outputs, replay


@contextmanager
def _isolated_from_other_graphs() -> Iterator[None]:
    """Keeps other graphs from interfering with a capture.

    The garbage collector is paused, so that it destroys no graph meanwhile. cuBLAS is made to take a new workspace from
    the graph's memory pool, where no other graph frees it.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()


@contextmanager
def _raising_on_sync() -> Iterator[None]:
    """Makes PyTorch raise on a host-device sync before CUDA sees it, so that the capture can still end cleanly."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)

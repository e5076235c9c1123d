"""Functions of tensors, captured once as CUDA graphs and then replayed. No GPU has run this code."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from specalign.utils.errors import UserError, first_line

Tensors = tuple[Tensor, ...]
Thunk = Callable[[], Tensors]
# Runs a function exactly once. Returns its outputs, and a way to repeat its kernels on the same memory.
Capture = Callable[[Thunk], tuple[Tensors, Thunk]]

_MAX_GRAPHS = 128  # a scheduler verifies chains and trees of some thirty sizes each


class Graphs:
    num_captures: ClassVar[int] = 0  # in this process, so that a timer can tell whether it timed one

    def __init__(self, capture: Capture | None) -> None:
        """With None, functions are simply called."""
        self._capture = capture
        self._captured: dict[Any, tuple[list[Tensor], Thunk]] = {}

    def run(self, function: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """There is a graph for each set of shapes and of arguments that are not tensors.

        Nothing else that `function` reads on the host may change from call to call.
        """
        if self._capture is None:
            return function(*arguments)
        key = function, *((a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments)
        if key in self._captured:
            inputs, replay = self._captured[key] = self._captured.pop(key)
            for kept, new in zip(inputs, _tensors(arguments), strict=True):
                kept.copy_(new)
            outputs = replay()
        else:
            fixed = [a.clone() if isinstance(a, Tensor) else a for a in arguments]
            outputs, replay = self._capture(lambda: function(*fixed))
            Graphs.num_captures += 1
            self._captured[key] = _tensors(fixed), replay
            if len(self._captured) > _MAX_GRAPHS:
                del self._captured[next(iter(self._captured))]
        # The next replay overwrites them.
        return tuple(output.clone() for output in outputs)

    def clear(self) -> None:
        self._captured.clear()


def _tensors(arguments: Any) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def choose_capture(device: torch.device) -> Capture:
    """Only CUDA has graphs. Elsewhere the function runs again, on the same fixed inputs."""
    return _CudaCapture(device) if device.type == "cuda" else lambda function: (function(), function)


class _CudaCapture:
    """Its graphs share one pool of memory. That is safe as they run one at a time, and their outputs are copied."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Thunk) -> tuple[Tensors, Thunk]:
        device, graph = self._stream.device, torch.cuda.CUDAGraph()
        # This run also compiles and tunes, which a capture may not do. A capture executes nothing.
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            first = function()
        torch.cuda.synchronize(device)
        pool = None if self._pool_owner is None else self._pool_owner.pool()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.device(device), _undisturbed(), capturing, _syncs_refused():
                outputs = function()
        except RuntimeError as error:
            raise UserError(f"A CUDA graph failed: {first_line(error)}. Set target.layer_kernel=stock.") from error
        self._pool_owner = self._pool_owner or graph

        def replay() -> Tensors:
            graph.replay()
            return outputs

        return first, replay


@contextmanager
def _undisturbed() -> Iterator[None]:
    """No other graph is collected inside, and cuBLAS takes a workspace from the pool, which no other graph frees."""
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
def _syncs_refused() -> Iterator[None]:
    """PyTorch then raises before CUDA sees the sync, and the capture can still end cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)

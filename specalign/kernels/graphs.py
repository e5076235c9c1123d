"""Captures functions of tensors as CUDA graphs, and replays them. No GPU has run this code."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from specalign.utils.errors import first_line
from specalign.utils.tensors import map_tensors, tensors_in

log = logging.getLogger(__name__)

BoundFunction = Callable[[], Any]
"""A function whose input tensors are already fixed. It returns a tensor, or nested tuples of tensors."""

Capture = Callable[[BoundFunction], tuple[Any, BoundFunction]]
"""Executes a function exactly once. Returns its outputs, and a function that replays its kernels on the same memory."""

# Far more than a decoder needs, unless its callers keep changing the sampling parameters.
_MAX_GRAPHS = 256

# A first replay must give the eager outputs, within this tolerance, in this share of the batch. It need not in every
# row, because a kernel that sums with atomics can flip a near-tie.
_REPLAY_TOLERANCE = 0.05
_MIN_AGREEING_SHARE = 0.75


@dataclass(frozen=True)
class _CapturedGraph:
    """Holds one graph, with the static tensors that it reads its inputs from."""

    static_inputs: list[Tensor]
    replay: BoundFunction


def _warn_of_failure(reason: str) -> None:
    log.warning("Graphs are off, and steps now run eagerly, because %s.", reason)


class Graphs:
    """Caches one graph for each function and each signature of its arguments, and evicts the least recently used.

    Every new graph is replayed once, and compared with the eager run. If it cannot be captured or disagrees, graphs are
    turned off for good, and `on_failure` is told why.
    """

    # Counts every capture in this process, so that a timer can tell whether its measurement included one.
    num_captures: ClassVar[int] = 0

    def __init__(self, capture: Capture | None, on_failure: Callable[[str], None] = _warn_of_failure) -> None:
        """If `capture` is None, nothing is captured, and `run` simply calls the function."""
        self.failure: str | None = None
        self._capture = capture
        self._on_failure = on_failure
        self._graphs: dict[Any, _CapturedGraph] = {}  # the least recently used comes first

    @property
    def is_on(self) -> bool:
        return self._capture is not None

    def run(self, function: Callable[..., Any], *arguments: Any, num_real_rows: int | None = None) -> Any:
        """Returns `function(*arguments)`, by replaying its graph. The first call with a signature captures the graph.

        The arguments may be nested tuples. The signature is each tensor's shape and dtype, and every other value.
        Anything else that `function` reads on the host must be the same in every call. Calling it twice with the same
        arguments must do no harm, and the first dimension of each output must be the batch. Its rows from
        `num_real_rows` on are padding, which need not be the same in both calls.
        """
        if self._capture is None:
            return function(*arguments)

        key = (function, map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        graph = self._graphs.pop(key, None)
        if graph is None:
            return self._capture_and_check(self._capture, key, function, arguments, num_real_rows)

        self._store(key, graph)
        for static_input, new_input in zip(graph.static_inputs, tensors_in(arguments), strict=True):
            static_input.copy_(new_input)
        # The next replay overwrites the outputs.
        return map_tensors(Tensor.clone, graph.replay())

    def clear(self) -> None:
        """Drops every graph, as is needed when a tensor that they read has been reallocated."""
        self._graphs.clear()

    def _capture_and_check(
        self,
        capture: Capture,
        key: Any,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        num_real_rows: int | None,
    ) -> Any:
        Graphs.num_captures += 1
        static_arguments = map_tensors(Tensor.clone, arguments)
        try:
            outputs, replay = capture(lambda: function(*static_arguments))
            expected = [output[:num_real_rows].clone() for output in tensors_in(outputs)]
            # The replay has the last word on what is stored, so its outputs are the ones to return.
            outputs = map_tensors(Tensor.clone, replay())
            if _agree([output[:num_real_rows] for output in tensors_in(outputs)], expected):
                self._store(key, _CapturedGraph(tensors_in(static_arguments), replay))
                return outputs
            reason = "a replayed graph disagreed with the eager step"
        except RuntimeError as error:
            reason = f"a graph could not be captured: {first_line(error)}"

        self._capture = None
        self.failure = reason
        self.clear()
        self._on_failure(reason)
        # This also rewrites whatever a wrong replay has stored.
        return function(*arguments)

    def _store(self, key: Any, graph: _CapturedGraph) -> None:
        """Stores a graph as the most recently used."""
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            oldest_key = next(iter(self._graphs))
            del self._graphs[oldest_key]


def _agree(replayed: list[Tensor], expected: list[Tensor]) -> bool:
    """Returns whether enough rows of the batch are the same in every output."""
    rows_agree = []
    for left, right in zip(replayed, expected, strict=True):
        is_close = torch.isclose(left.float(), right.float(), rtol=0, atol=_REPLAY_TOLERANCE, equal_nan=True)
        rows_agree.append(is_close[..., None].flatten(1).all(1))
    return not rows_agree or bool(torch.stack(rows_agree).all(0).float().mean() >= _MIN_AGREEING_SHARE)


def choose_capture(device: torch.device) -> Capture:
    """Returns the way to capture a function on this device. Only CUDA has real graphs."""
    return _CudaCapture(device) if device.type == "cuda" else _eager_capture


def _eager_capture(function: BoundFunction) -> tuple[Any, BoundFunction]:
    """Captures nothing: a replay calls the function again, on the same static inputs."""
    return function(), function


class _CudaCapture:
    """Captures CUDA graphs that share one memory pool.

    Sharing is safe, because the graphs run one at a time and their outputs are copied.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # They are held weakly, so that the pool is freed with the last of them.
        self._live_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__(self, function: BoundFunction) -> tuple[Any, BoundFunction]:
        device = self._stream.device
        graph = torch.cuda.CUDAGraph()

        # A capture executes nothing, so this eager run gives the outputs. It also triggers any compiling and
        # autotuning, which are not allowed during a capture.
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            eager_outputs = function()
        torch.cuda.synchronize(device)

        earlier_graph = next(iter(self._live_graphs), None)
        pool = None if earlier_graph is None else earlier_graph.pool()
        # "thread_local" lets other threads, such as NCCL's watchdog, go on calling CUDA.
        capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(device), _isolated_from_other_graphs(), capturing, _raising_on_sync():
            static_outputs = function()
        self._live_graphs.add(graph)

        def replay() -> Any:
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

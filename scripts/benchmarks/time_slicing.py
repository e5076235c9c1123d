"""Times long tasks against each other on a machine whose speed varies.

A task such as a training cannot be interleaved with another prompt by prompt. So each task gets a process, and the
processes take turns: one runs for a second, while the others are stopped with SIGSTOP.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from benchmarking import measure_cpu_flops

_SLICE_SECONDS = 1.0

Output = TypeVar("Output")

# Does the untimed preparation of a task, such as loading a model, and returns the task. It must be picklable.
PrepareTask = Callable[[], Callable[[], Output]]


@dataclass(frozen=True)
class TaskResult(Generic[Output]):
    """Holds what a task returned, and how long it ran."""

    output: Output
    seconds: float  # the sum of its time slices
    # The machine's mean FLOP/s until the task ended. The slowest task ends alone, when the machine may have changed.
    flops: float


class _TaskProcess(Generic[Output]):
    """Runs one task in a child process, a time slice at a time."""

    def __init__(self, prepare: PrepareTask[Output]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_task, args=(prepare, child_connection))
        self._process.start()
        child_connection.close()
        self.seconds = 0.0

    def pause_when_prepared(self) -> None:
        """Waits for the preparation, and stops the process so that the task begins in its first slice."""
        self._connection.recv()
        self._send_signal(signal.SIGSTOP)
        self._connection.send("start")

    def run_slice(self) -> bool:
        """Lets the task run for one time slice, and returns whether it has finished."""
        start_time = time.perf_counter()
        self._send_signal(signal.SIGCONT)
        has_finished = self._connection.poll(_SLICE_SECONDS)
        self.seconds += time.perf_counter() - start_time

        if not has_finished:
            self._send_signal(signal.SIGSTOP)
        return has_finished

    def join(self) -> Output:
        """Returns the finished task's output, once its process has exited."""
        output = self._connection.recv()
        self._process.join()
        return output

    def kill(self) -> None:
        self._process.kill()

    def _send_signal(self, signal_number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal_number)


def run_time_sliced(tasks: Mapping[str, PrepareTask[Output]]) -> dict[str, TaskResult[Output]]:
    """Runs every task to its end, in alternating time slices, and returns the results in the order of `tasks`."""
    running: dict[str, _TaskProcess[Output]] = {}
    results = {}
    flops_samples = []

    try:
        for name, prepare in tasks.items():
            running[name] = _TaskProcess(prepare)
            running[name].pause_when_prepared()

        while running:
            flops_samples.append(measure_cpu_flops())
            for name, process in list(running.items()):
                has_finished = process.run_slice()
                if has_finished:
                    results[name] = TaskResult(process.join(), process.seconds, statistics.mean(flops_samples))
                    del running[name]
    finally:
        # Processes are left only after an error or an interrupt.
        for process in running.values():
            process.kill()

    return {name: results[name] for name in tasks}


def _run_task(prepare: PrepareTask[Output], connection: Connection) -> None:
    """Prepares the task in the child process, runs it when the parent says so, and sends back its output."""
    task = prepare()
    connection.send("prepared")
    connection.recv()
    connection.send(task())

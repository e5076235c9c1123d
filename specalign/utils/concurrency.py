"""Maps a function over a stream on threads or processes, with only a few items in memory at a time."""

import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from specalign.utils.signals import TIME_LIMIT

Item = TypeVar("Item")
Output = TypeVar("Output")

_worker_function: Any = None  # set in each worker process


def map_on_threads(function: Callable[[Item], Output], items: Iterable[Item], num_threads: int) -> Iterator[Output]:
    """Yields the outputs as they finish, and starts another item for each. The first error is raised."""
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    remaining = iter(items)

    # A ThreadPoolExecutor's threads would keep an exiting process waiting for a server. These do not.
    with ThreadPool(num_threads) as threads:

        def start(count: int) -> int:
            next_items = list(itertools.islice(remaining, count))
            for item in next_items:
                threads.apply_async(function, [item], callback=finished.put, error_callback=finished.put)
            return len(next_items)

        num_running = start(num_threads)
        while num_running:
            output = finished.get()
            if isinstance(output, Exception):
                raise output
            num_running += start(1) - 1
            yield output


def map_on_processes(
    function: Callable[[Item], Output], items: Iterable[Item], num_workers: int
) -> Generator[Output, None, None]:
    """Yields the outputs in the order of the items. `function` is sent to each worker once, and must not use a GPU."""
    # A forked worker need not import transformers again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    running: deque[Future[Output]] = deque()
    with ProcessPoolExecutor(num_workers, context, initializer=_start_worker, initargs=(function,)) as workers:
        for item in items:
            running.append(workers.submit(_call_worker_function, item))
            if len(running) > 2 * num_workers:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def usable_cores() -> set[int]:
    """Returns the cores that this process may run on, or none if the system does not say."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _start_worker(function: Callable[[Any], Any]) -> None:
    """Leaves stop signals to the parent, and ends this worker when the parent ends, even if that is killed."""
    global _worker_function
    _worker_function = function

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGINT, *TIME_LIMIT):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)

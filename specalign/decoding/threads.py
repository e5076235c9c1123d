"""Runs a round on no more CPU threads than other programs leave cores free.

A round has hundreds of OpenMP barriers. If one thread has no core, the others spin at each until it gets one back.
No wait policy suits both cases: one that sleeps early enough for busy cores is slower on idle ones.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from specalign.utils.concurrency import usable_cores

log = logging.getLogger(__name__)

FIXED_VARIABLE = "SPECALIGN_FIXED_THREADS"

_WINDOW_SECONDS = 0.1  # the system counts CPU time in steps of 10 ms
_MAX_PAUSE_SECONDS = 0.05  # the load during a longer pause between rounds says little about the load now
_TOLERATED_LOAD = 0.4  # in cores, for the noise of that count


class _Reading(NamedTuple):
    seconds: float
    others_cpu_seconds: float  # on the cores that this process may use
    num_cores: int


def _read_load() -> _Reading:
    cores = usable_cores()
    times = [entry for core, entry in enumerate(psutil.cpu_times(percpu=True)) if core in cores or not cores]
    # Work of low priority is left out, since it gives way.
    busy_seconds = sum(entry.user + entry.system for entry in times)
    return _Reading(time.monotonic(), busy_seconds - time.process_time(), len(cores) or len(times))


class FreeCores:
    """Measures the load while rounds run, and keeps its last result from call to call."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._window_start: _Reading | None = None
        self._last_round_end = 0.0
        self._has_logged = False

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Wraps one round. PyTorch's number of threads is the same afterwards."""
        num_threads = torch.get_num_threads()
        if num_threads == 1 or os.environ.get(FIXED_VARIABLE) == "1":
            yield
            return

        self._update()
        limit = min(self._count or num_threads, num_threads)
        if limit < num_threads:
            self._log_once(limit, num_threads)
            torch.set_num_threads(limit)
        try:
            yield
        finally:
            if limit < num_threads:
                torch.set_num_threads(num_threads)
            self._last_round_end = time.monotonic()

    def _update(self) -> None:
        now = time.monotonic()
        start = self._window_start
        if start is None or now - self._last_round_end > _MAX_PAUSE_SECONDS:
            self._window_start = _read_load()
        elif now - start.seconds >= _WINDOW_SECONDS:
            end = self._window_start = _read_load()
            load = (end.others_cpu_seconds - start.others_cpu_seconds) / (end.seconds - start.seconds)
            self._count = max(1, int(end.num_cores - load + _TOLERATED_LOAD))

    def _log_once(self, limit: int, num_threads: int) -> None:
        if not self._has_logged:
            log.info("Other programs keep cores busy, so decoding uses %d of %d threads for now.", limit, num_threads)
        self._has_logged = True


# The load is the machine's, so all decoders share what is known of it.
FREE_CORES = FreeCores()

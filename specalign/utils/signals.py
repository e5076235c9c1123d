"""Stopping on request: Ctrl-C, SIGTERM, and SLURM's warning before a time limit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

TIME_LIMIT = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))


class Stopped(BaseException):
    """Not an `Exception`, so that no library's handler swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM, *TIME_LIMIT)
    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if can_handle}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def stop_at_once() -> Iterator[None]:
    """For work that is on disk as soon as it is done."""

    def stop(number: int, _: Any) -> None:
        raise Stopped(number)

    with _handled_by(stop):
        yield


@contextmanager
def stop_when_ready() -> Iterator[list[int]]:
    """Yields the signals received so far. The block should save and end when it sees one; `Stopped` follows."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)

    with _handled_by(note):
        yield received
    if received:
        raise Stopped(received[0])

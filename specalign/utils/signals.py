"""Stops a command on Ctrl-C, on SIGTERM, and on SLURM's warning before a time limit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# The signals by which SLURM warns that a job's time is nearly up. Windows has neither.
TIME_LIMIT = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *TIME_LIMIT)


class Stopped(BaseException):
    """Ends a command that received a stop signal. It is not an `Exception`, so that no library swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


@contextmanager
def stop_at_once() -> Iterator[None]:
    """Raises `Stopped` as soon as a stop signal arrives. This suits work that is on disk as soon as it is done."""

    def raise_stopped(number: int, _: Any) -> None:
        raise Stopped(number)

    with _handle_stop_signals(raise_stopped):
        yield


@contextmanager
def stop_when_ready() -> Iterator[list[int]]:
    """Delays `Stopped` until the block ends, and yields the list to which arriving stop signals are appended.

    The block should check the list often, and save its work and end once the list is not empty.
    """
    received: list[int] = []

    def record(number: int, _: Any) -> None:
        received.append(number)

    with _handle_stop_signals(record):
        yield received

    if received:
        raise Stopped(received[0])


@contextmanager
def _handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Installs the handler for the block. Python allows that only in the main thread, so others get no handler."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, handler)

    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)

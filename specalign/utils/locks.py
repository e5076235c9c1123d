"""Keeps two commands from writing the same output. The operating system frees a lock when its process dies."""

import errno
import logging
import os
import sys
from pathlib import Path

from specalign.utils.errors import first_line

log = logging.getLogger(__name__)


class Lock:
    """Locks a file for one writer, or for any number of readers.

    A `with` block releases the lock at its end, but does not acquire it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, *, write: bool, wait: bool = False) -> bool:
        """Takes the lock, or changes the mode of one that is held. Returns False if another command is in the way.

        Where the system cannot lock files, this logs a warning and returns True.
        """
        if sys.platform == "win32":
            self._warn_unavailable("Windows")
            return True
        import fcntl

        if self._descriptor is None:
            try:
                self._descriptor = self._open(write)
            except OSError:
                if write:
                    raise
                # A reader may go without a lock: this can be someone else's corpus, in a read-only folder.
                return True

        operation = fcntl.LOCK_EX if write else fcntl.LOCK_SH
        if not wait:
            operation |= fcntl.LOCK_NB

        try:
            fcntl.flock(self._descriptor, operation)
        except OSError as error:
            is_held_elsewhere = error.errno in (errno.EAGAIN, errno.EACCES)
            if is_held_elsewhere:
                return False
            self._warn_unavailable(first_line(error))
        return True

    def release(self) -> None:
        """Releases the lock, if it is held."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self, write: bool) -> int:
        """Opens or creates the lock file. A reader that may not write to it opens it read-only."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return os.open(self.path, os.O_RDWR | os.O_CREAT, mode=0o666)
        except OSError:
            if write:
                raise
            return os.open(self.path, os.O_RDONLY)

    def _warn_unavailable(self, reason: str) -> None:
        log.warning("%s cannot be locked (%s), so a second writer would go unnoticed.", self.path.parent, reason)

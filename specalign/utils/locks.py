"""Keeps two commands from writing the same output. The system frees a lock when its process dies."""

import errno
import logging
import os
import sys
from pathlib import Path

from specalign.utils.errors import first_line

log = logging.getLogger(__name__)


class Lock:
    """Held by one writer, or by any number of readers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, *, write: bool, wait: bool = False) -> bool:
        """False if another command is in the way. A lock that is held already changes its kind."""
        if sys.platform == "win32":
            return self._unavailable("Windows")
        import fcntl

        try:
            self._descriptor = self._descriptor or self._open(write)
        except OSError:
            if write:
                raise
            return True  # someone else's corpus, in a folder that this user can only read
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_EX if write else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            return self._unavailable(first_line(error))
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self, write: bool) -> int:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            if write:
                raise
            return os.open(self.path, os.O_RDONLY)

    def _unavailable(self, reason: str) -> bool:
        log.warning("%s cannot be locked (%s), so a second writer would go unnoticed.", self.path.parent, reason)
        return True

"""Makes private folders for the files that a server reads or writes, and clears those that killed commands left."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from specalign.utils.locks import Lock
from specalign.utils.paths import free_bytes

_PREFIX = "specalign-vllm-"
_LOCK_FILE = "in-use"
_SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED_MEMORY_BYTES = 8e9  # a container often has only 64 MB


class ScratchFolder:
    """Creates a folder inside `parent`, by default in memory, and marks it as in use until `close` removes it."""

    def __init__(self, parent: str | None) -> None:
        parent_folder = Path(parent).expanduser().resolve() if parent else _default_parent()
        parent_folder.mkdir(parents=True, exist_ok=True)
        _remove_unused(parent_folder)

        # The folder gets its name only once it is locked, so that no other command can take it for unused.
        unnamed = Path(tempfile.mkdtemp(prefix=".specalign-", dir=parent_folder))
        self._lock = Lock(unnamed / _LOCK_FILE)
        self._lock.acquire(write=True)
        self.path = unnamed.rename(parent_folder / unnamed.name.replace(".specalign-", _PREFIX))

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()


def _default_parent() -> Path:
    if _SHARED_MEMORY.is_dir() and free_bytes(_SHARED_MEMORY) >= _MIN_SHARED_MEMORY_BYTES:
        return _SHARED_MEMORY
    return Path(tempfile.gettempdir())


def _remove_unused(parent_folder: Path) -> None:
    for folder in parent_folder.glob(f"{_PREFIX}*"):
        # Its owner may remove it at any moment.
        with suppress(OSError), Lock(folder / _LOCK_FILE) as lock:
            is_ours = not folder.is_symlink() and folder.stat().st_uid == os.getuid() and lock.path.exists()
            if is_ours and lock.acquire(write=True):
                shutil.rmtree(folder)

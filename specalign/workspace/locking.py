"""Keeps commands that run at the same time, such as the jobs of a sweep, from writing the same output.

Only rank 0 takes these locks.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from specalign.data.corpus import Corpus
from specalign.utils.errors import require
from specalign.utils.locks import Lock

log = logging.getLogger(__name__)


def output_lock(run_folder: Path, output: str) -> Lock:
    """Returns the lock of one of a run's outputs, not yet acquired."""
    return Lock(run_folder / ".locks" / output)


@contextmanager
def writing_drafter(run_folder: Path, drafter_folder: Path) -> Iterator[None]:
    """Holds the lock on one drafter's checkpoints. Raises `UserError` if another command has it."""
    with output_lock(run_folder, f"checkpoints-{drafter_folder.name}") as lock:
        require(
            lock.acquire(write=True),
            f"Another command is writing {drafter_folder}. Wait for it, stop it, or give another name.",
        )
        yield


@dataclass(frozen=True)
class RunSnapshot:
    """Records what a command found in the run folder, so that it can tell if another command has changed it since."""

    corpus_id: str | None
    checkpoints: list[Path]  # of the drafters that the command trains

    @classmethod
    def take(cls, corpus_folder: Path, drafter_folders: Iterable[Path]) -> "RunSnapshot":
        checkpoints = []
        for folder in drafter_folders:
            checkpoints += sorted(folder.glob("step-*"))
        return cls(_corpus_id(corpus_folder), checkpoints)


class CorpusLock:
    """Lets one command write a corpus, or any number read it. The lock file is beside the corpus, as runs share it."""

    def __init__(self, corpus_folder: Path) -> None:
        self._folder = corpus_folder
        resolved = corpus_folder.resolve()
        self._lock = Lock(resolved.with_name(f".{resolved.name}.lock"))

    def acquire(self, *, write: bool, may_wait: bool, seen_corpus_id: str | None) -> bool:
        """Returns True with the lock held, or False if another command has written the corpus in the meantime.

        After False, the caller must release the lock and look at the corpus again. `seen_corpus_id` is the id of the
        corpus that the caller last found, if any.
        """
        if self._lock.acquire(write=write):
            return True

        if self._lock.acquire(write=False):
            # There are only readers. Either they have just made a new corpus, or they use the one to be replaced.
            corpus_id = _corpus_id(self._folder)
            require(
                corpus_id is None or corpus_id != seen_corpus_id,
                f"Another command is reading {self._folder}, so it cannot be replaced. Wait for it, or stop it.",
            )
            return False

        require(may_wait, f"Another command is writing {self._folder}. Wait for it, or stop it.")
        log.info("Waiting for the command that is writing %s.", self._folder)
        self._lock.acquire(write=False, wait=True)
        return False

    def downgrade(self) -> None:
        """Turns the write lock into a read lock, so that the commands that wait for the corpus can go on."""
        self._lock.acquire(write=False, wait=True)

    def release(self) -> None:
        self._lock.release()


def _corpus_id(folder: Path) -> str | None:
    return Corpus(folder).id if Corpus.exists(folder) else None

"""Starts the SSD worker, sends it commands, and kills it."""

import os
import subprocess
import weakref
from multiprocessing import Pipe
from pathlib import Path

import specalign
from specalign.drafters.ssd import worker
from specalign.drafters.ssd.messages import Command, Envelope, Reply
from specalign.utils.startup import main_command


class WorkerLost(Exception):
    """Reports that the worker died, or was killed for not answering."""


class WorkerProcess:
    """Runs worker.py in a child process, which is killed at the latest when this object is garbage collected."""

    def __init__(self) -> None:
        self._num_commands = 0
        self._pipe, worker_end = Pipe()

        # multiprocessing's spawn would run the user's script again, so the worker is a plain subprocess.
        self.process = subprocess.Popen(
            main_command(worker.__name__, str(worker_end.fileno())),
            env=os.environ | {"PYTHONPATH": _python_path()},
            pass_fds=[worker_end.fileno()],
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _kill, self.process)
        worker_end.close()

    def call(self, command: Command, timeout: float | None) -> Reply:
        """Sends a command and returns its reply. If none comes, it kills the worker and raises `WorkerLost`."""
        self._num_commands += 1
        try:
            self._pipe.send(Envelope(self._num_commands, command))
            while self._pipe.poll(timeout):
                envelope = self._pipe.recv()
                # A call that was interrupted leaves its reply in the pipe, and that reply is skipped here.
                if envelope.number == self._num_commands:
                    return envelope.message
            cause = f"The draft process gave no answer in {timeout:g} s"
        except (EOFError, OSError):
            cause = "The draft process died"

        self.stop()
        raise WorkerLost(f"{cause} (exit code {self.process.returncode})")

    def stop(self) -> None:
        """Kills the worker and waits for it to exit. A second call does nothing."""
        self._finalizer()


def _python_path() -> str:
    """Returns a PYTHONPATH under which the worker imports this same copy of specalign."""
    paths = [str(Path(specalign.__file__).parents[1])]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    return os.pathsep.join(paths)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()

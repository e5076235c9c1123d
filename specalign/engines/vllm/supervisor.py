"""Runs a server for as long as the command that started it lives: `python supervisor.py SCRATCH PROGRAM ARGUMENT...`.

Its standard input is a pipe from that command, which the operating system closes however the command ends. It leads a
process group that holds the server and all its workers. It imports only the standard library, so it starts at once.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 20  # from SIGTERM to SIGKILL


def main() -> None:
    scratch_folder, *arguments = sys.argv[1:]

    # SLURM warns every process of a job that its time is nearly up. The ranks still need the server to end their step,
    # and it inherits signals that are ignored.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)

    try:
        server = subprocess.Popen(arguments, stdin=subprocess.DEVNULL)
        threading.Thread(target=_stop_when_input_ends, args=[server], daemon=True).start()
        print(f"The server exited with code {server.wait()}.", flush=True)
    except OSError as error:
        print(f"The server could not be run: {error}", flush=True)
    finally:
        shutil.rmtree(scratch_folder, ignore_errors=True)
        # A worker that outlived the server would keep its GPU. This ends the supervisor too.
        os.killpg(0, signal.SIGKILL)


def _stop_when_input_ends(server: subprocess.Popen) -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(GRACE_SECONDS)
    server.kill()


if __name__ == "__main__":
    main()

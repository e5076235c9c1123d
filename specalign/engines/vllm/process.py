"""Starts one vLLM server on this node, waits until it answers, and stops it."""

import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from specalign.engines.connection import Connection
from specalign.engines.vllm import supervisor
from specalign.engines.vllm.scratch import ScratchFolder
from specalign.utils.errors import UserError

_POLL_SECONDS = 0.5
_PROBE_TIMEOUT_SECONDS = 5
_NUM_QUOTED_LINES = 8
_MAX_QUOTED_CHARACTERS = 300  # of one line

# vLLM would take the launcher's variables for those of its own workers, and wait for ranks that never come.
_LAUNCHER_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
# Trainers often set expandable segments here, with which vLLM refuses to hand over hidden states.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception)\b:|\berror:")


class VllmProcess:
    """Runs `arguments` under `supervisor.py`, with its output in `log_file`. It takes over the scratch folder.

    It runs on `cores`, or else on those of this process.
    The server listens on loopback only. Its random key tells it from any other server that took the same port first.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        scratch: ScratchFolder,
        log_file: Path,
        cores: Collection[int] = (),
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.key = secrets.token_hex(16)
        self.log_file = log_file
        self._scratch = scratch

        arguments = [*arguments, "--host", "127.0.0.1", "--port", str(port)]
        inherited = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)}
        for name in _ALLOCATOR_VARIABLES:
            inherited.pop(name, None)

        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("a") as output:
            print(shlex.join(arguments), file=output, flush=True)
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", supervisor.__file__, scratch.path, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**inherited, **variables, "VLLM_API_KEY": self.key},
                start_new_session=True,
                preexec_fn=partial(os.sched_setaffinity, 0, cores) if cores else None,
            )

    def wait_until_ready(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not is_healthy(self.url, self.key):
            if self._supervisor.poll() is not None:
                raise UserError(f"vLLM did not start. {quote_log(self.log_file)}\nvllm.args gives it further flags.")
            if time.monotonic() > deadline:
                raise UserError(f"vLLM is not ready in time. Raise vllm.startup_minutes. {quote_log(self.log_file)}")
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(2 * supervisor.GRACE_SECONDS)

        # The group is empty by now, unless the supervisor itself was killed.
        with suppress(OSError):
            os.killpg(self._supervisor.pid, signal.SIGKILL)
        self._scratch.close()


def is_healthy(url: str, key: str | None) -> bool:
    try:
        connection = Connection(url, _PROBE_TIMEOUT_SECONDS, key=key)
        connection.text("health")
        connection.models()  # only this asks for the key
    except UserError:
        return False
    return True


def quote_log(log_file: Path) -> str:
    """Quotes the last errors in a server's log, and its last line. A worker's error comes long before the log's end."""
    errors: deque[str] = deque(maxlen=_NUM_QUOTED_LINES)
    last_line = ""
    with log_file.open(errors="replace") as file:
        for last_line in filter(None, map(str.strip, file)):
            if _ERROR_LINE.search(last_line) and " WARNING " not in last_line:
                errors.append(last_line)

    lines = dict.fromkeys(line[:_MAX_QUOTED_CHARACTERS] for line in [*errors, last_line])
    return f"From {log_file}:" + "".join(f"\n  {line}" for line in lines)

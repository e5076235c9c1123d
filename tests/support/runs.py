"""Starting commands as real processes, and reading what they left behind."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def execute(*command, timeout=400, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # A launcher's ranks outlive it.
            for member in [*process.children(recursive=True), process]:
                member.kill()
            output, errors = process.communicate()
    assert process.returncode == 0, output[-3000:] + errors[-6000:]
    return output + errors


def torchrun(num_ranks):
    return [
        BIN / "torchrun",
        f"--nproc-per-node={num_ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def rank_variables(size, host="127.0.0.1"):
    shared = os.environ | {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(free_port())}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def card_section(export, title):
    """The code under a heading of an export's card."""
    section = (export / "README.md").read_text().split(f"### {title}\n")[1].split("\n#")[0]
    return "\n".join(line[4:] for line in section.splitlines() if line.startswith("    "))


def card_command(export, title):
    return shlex.split(card_section(export, title))


def report(run):
    return json.loads((run / "report.json").read_text())


def steps(run, name):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints" / name).glob("step-*"))


def manifest(run, name, step=None):
    return json.loads(
        (run / "checkpoints" / name / f"step-{step or steps(run, name)[-1]}" / "specalign.json").read_text()
    )


def weights(run):
    """Every tensor of every checkpoint, by its path."""
    files = sorted((run / "checkpoints").glob("*/step-*/*.safetensors"))
    return {
        f"{file.relative_to(run)}/{key}": tensor.clone() for file in files for key, tensor in load_file(file).items()
    }


def _records(path):
    """A .wandb file is a LevelDB log of protobuf records, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pending = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (left := 32768 - offset % 32768) < 7:
            offset += left
            continue
        size, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending, offset = pending + data[offset + 7 : offset + 7 + size], offset + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_runs(run):
    """What each process logged offline, oldest first."""
    found = []
    for path in sorted((run / "wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = list(_records(path))
        first = next(record.run for record in records if record.HasField("run"))
        logged = {"name": first.display_name, "id": first.run_id, "group": first.run_group}
        logged["config"] = _values(first.config.update)
        logged["history"] = [_values(record.history.item) for record in records if record.HasField("history")]
        logged["artifacts"] = [record.artifact for record in records if record.HasField("artifact")]
        found.append(logged)
    return found


def curve(run, name, key="train/loss"):
    rows = [row for logged in wandb_runs(run) if logged["name"] == name for row in logged["history"]]
    return {row["_step"]: row[key] for row in rows if key in row}

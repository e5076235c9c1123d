"""Starts commands as real processes, and reads the files in a run folder."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent

# A .wandb file is a header followed by a LevelDB log, which splits each record into fragments that fit its blocks.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_FRAGMENT_HEADER_BYTES = 7  # a checksum (4 bytes), the length (2) and the fragment's type (1)
_WHOLE_RECORD = 1
_LAST_FRAGMENT = 4


# Processes.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def execute(*command, timeout=400, **options):
    """Runs a command, asserts that it succeeds, and returns its stdout followed by its stderr."""
    arguments = [str(word) for word in command]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Killing only a launcher would leave its ranks running.
            for member in [*process.children(recursive=True), process]:
                member.kill()
            stdout, stderr = process.communicate()

    assert process.returncode == 0, stdout[-3000:] + stderr[-6000:]
    return stdout + stderr


def torchrun(num_ranks):
    """Returns the start of a command that launches this many ranks on loopback."""
    return [
        BIN / "torchrun",
        f"--nproc-per-node={num_ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def rank_variables(size, host="127.0.0.1"):
    """Returns the environment of each of `size` ranks, as a launcher would set it."""
    common = os.environ | {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(free_port())}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def wait_for(condition, seconds=240):
    """Calls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def have_ended(pids):
    """Returns whether none of these processes runs. One that nobody has waited for yet counts as ended."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


# Exports, reports and checkpoints.


def card_section(export, title):
    """Returns the indented code under a heading of an export's model card."""
    card = (export / "README.md").read_text()
    after_heading = card.split(f"### {title}\n")[1]
    section = after_heading.split("\n#")[0]
    return "\n".join(line[4:] for line in section.splitlines() if line.startswith("    "))


def card_command(export, title):
    """Returns the words of the shell command under a heading of an export's model card."""
    return shlex.split(card_section(export, title))


def report(run):
    """Reads report.json."""
    return json.loads((run / "report.json").read_text())


def steps(run, name):
    """Returns the steps at which a drafter has a checkpoint, in ascending order."""
    checkpoints = (run / "checkpoints" / name).glob("step-*")
    return sorted(int(path.name.removeprefix("step-")) for path in checkpoints)


def manifest(run, name, step=None):
    """Reads the manifest of a drafter's checkpoint, by default the last."""
    step = step or steps(run, name)[-1]
    path = run / "checkpoints" / name / f"step-{step}" / "specalign.json"
    return json.loads(path.read_text())


def weights(run):
    """Reads every tensor of every checkpoint. A key is the file's path within the run, then the tensor's name."""
    tensors = {}
    for file in sorted((run / "checkpoints").glob("*/step-*/*.safetensors")):
        for name, tensor in load_file(file).items():
            tensors[f"{file.relative_to(run)}/{name}"] = tensor.clone()
    return tensors


# Offline W&B logs.


def _read_wandb_records(path):
    """Yields the protobuf records of a .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    offset = _FILE_HEADER_BYTES
    record_bytes = b""
    while offset + _FRAGMENT_HEADER_BYTES <= len(data):
        # The end of a block is padding if it has no room for a fragment's header.
        bytes_left_in_block = _BLOCK_BYTES - offset % _BLOCK_BYTES
        if bytes_left_in_block < _FRAGMENT_HEADER_BYTES:
            offset += bytes_left_in_block
            continue

        length = int.from_bytes(data[offset + 4 : offset + 6], "little")
        fragment_type = data[offset + 6]
        offset += _FRAGMENT_HEADER_BYTES
        record_bytes += data[offset : offset + length]
        offset += length

        if fragment_type in (_WHOLE_RECORD, _LAST_FRAGMENT):
            yield Record.FromString(record_bytes)
            record_bytes = b""


def _items_to_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _read_wandb_run(path):
    records = list(_read_wandb_records(path))
    header = next(record.run for record in records if record.HasField("run"))
    return {
        "name": header.display_name,
        "id": header.run_id,
        "group": header.run_group,
        "config": _items_to_dict(header.config.update),
        "history": [_items_to_dict(record.history.item) for record in records if record.HasField("history")],
        "artifacts": [record.artifact for record in records if record.HasField("artifact")],
    }


def wandb_runs(run):
    """Reads each offline W&B log in a run folder, oldest first."""
    paths = sorted((run / "wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [_read_wandb_run(path) for path in paths]


def curve(run, name, key="train/loss"):
    """Returns the values of one metric by step, from all the W&B logs with this name."""
    values = {}
    for wandb_run in wandb_runs(run):
        if wandb_run["name"] != name:
            continue
        for metrics in wandb_run["history"]:
            if key in metrics:
                values[metrics["_step"]] = metrics[key]
    return values

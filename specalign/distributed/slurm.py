"""Finds a rank's place in a SLURM job, and requeues a job that reaches its time limit."""

import os
import re
import subprocess
from collections.abc import Mapping

from specalign.utils.errors import first_line


def slurm_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns torchrun's variables for a task of srun. There are none outside a job step, or under another launcher."""
    if "RANK" in environment or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}

    tasks_by_node = _tasks_by_node(environment["SLURM_STEP_TASKS_PER_NODE"])
    host = "127.0.0.1" if len(tasks_by_node) == 1 else _first_host(environment["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node get different ports, all below the range that Linux hands out by itself.
    port = 15000 + (int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])) % 15000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks_by_node[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": environment.get("MASTER_ADDR", host),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    }


def _tasks_by_node(counts: str) -> list[str]:
    """Expands SLURM's short form: 4(x2),3 gives 4, 4 and 3."""
    tasks = []
    for count, num_nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        tasks += [count] * int(num_nodes or 1)
    return tasks


def _first_host(hosts: str) -> str:
    """Returns the first name in a SLURM host list: gpu[07-09,12],login1 gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def requeue(max_requeues: int) -> str:
    """Asks SLURM to requeue this job, and returns a line for the log.

    Every rank asks, since SLURM may end the others as soon as one exits.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return ""
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= max_requeues:
        return f"Job {job} is not requeued: it has restarted max_requeues={max_requeues} times."

    # In an array, the last task's own id also names the whole array.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"

    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except subprocess.CalledProcessError as error:
        return f"scontrol did not requeue job {job}, unless another rank asked first: {error.stderr.strip()}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"scontrol could not requeue job {job}: {first_line(error)}"
    return f"Job {job} is requeued."

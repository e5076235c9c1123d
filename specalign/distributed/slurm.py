"""Puts a job that reaches its time limit back into the queue."""

import os
import subprocess

from specalign.utils.errors import first_line


def requeue(max_requeues: int) -> str:
    """What happened, for the log. Any rank may ask, since SLURM may end the others as soon as one exits."""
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

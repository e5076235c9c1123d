"""The processes of one command, as torchrun, accelerate, deepspeed or srun started them."""

import atexit
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from specalign.utils.errors import UserError, first_line, require

T = TypeVar("T")

# Ranks wait here while another generates or saves. A rank that dies closes its sockets, which ends the wait at once.
_PATIENCE = timedelta(days=14)


@dataclass(eq=False)
class ProcessGroup:
    """Every rank must make the same calls on it, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None  # over gloo, so that waiting holds no GPU
    _has_finished: bool = False

    @classmethod
    def join(cls) -> "ProcessGroup":
        os.environ.update(slurm_variables(os.environ))
        size = int(os.environ.get("WORLD_SIZE", 1))
        if size == 1:
            return cls()
        rank = int(os.environ["RANK"])
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // local_size)))
        if torch.cuda.is_available():
            # A scheduler may show each task only its own card.
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        try:
            if not dist.is_initialized():
                dist.init_process_group(backend())
            group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"Rank {rank} of {size} cannot join the others: {first_line(error)}\n"
                "Check MASTER_ADDR and MASTER_PORT; on a host with several networks, set GLOO_SOCKET_IFNAME."
            ) from error
        process_group = cls(rank, size, local_rank, local_size, group)
        # At exit and not after each command, because the jobs of a sweep share the default group.
        atexit.register(process_group._destroy)
        return process_group

    def finish(self) -> None:
        """Waits until every rank has done its work, so that none closes a connection that another still reads."""
        self.barrier()
        self._has_finished = True

    def _destroy(self) -> None:
        """Ends gloo's threads before Python shuts down.

        A thread that frees a collective's tensors during the shutdown cannot take the GIL, and aborts the process.
        """
        # The threads are joined when the last reference to their group goes.
        group, self.group = self.group, None
        if not dist.is_initialized():
            return
        if self._has_finished:
            dist.destroy_process_group()
        else:
            # After a failure another rank may be inside an NCCL collective, and destroying that group would hang.
            dist.destroy_process_group(group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._call(dist.all_gather_object, values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Its result, or its complaint, reaches every rank."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error
        self._call(dist.broadcast_object_list, outcome, src=0)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def check_cards(self, device: torch.device) -> None:
        """NCCL is first needed in training, which may be hours away."""
        cards = set(self.gather(str(torch.cuda.get_device_properties(device).uuid)))
        require(len(cards) == self.size, f"{self.size} ranks share {len(cards)} GPU(s). Start one rank for each GPU.")
        dist.all_reduce(torch.zeros(1, device=device))

    def _call(self, collective: Callable[..., object], *arguments: Any, **options: Any) -> None:
        try:
            collective(*arguments, **options, group=self.group)
        except RuntimeError as error:
            raise UserError("Another rank has stopped, and its log says why. The same command resumes.") from error


SINGLE_PROCESS = ProcessGroup()


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def slurm_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables for a task of srun; none if another launcher has set them, or outside a job step."""
    if "RANK" in environment or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}
    # Such as 4(x2),3.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [count for count, repeats in counts for _ in range(int(repeats or 1))]
    host = "127.0.0.1" if len(tasks) == 1 else _first_host(environment["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node get different ports, all below the range that Linux hands out by itself.
    port = 15000 + (int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])) % 15000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": environment.get("MASTER_ADDR", host),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    }


def _first_host(hosts: str) -> str:
    """gpu[07-09,12],login1 gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]

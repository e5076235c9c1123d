"""The ranks of one command, as torchrun, accelerate, deepspeed or srun started them."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from specalign.distributed.slurm import slurm_variables
from specalign.utils.errors import LOST_RANK, UserError, first_line, require

T = TypeVar("T")

# A rank may wait for days while another generates. A rank that dies closes its sockets, which ends the wait at once.
_CONTROL_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class _MainRankResult:
    value: Any = None
    error: Exception | None = None


@dataclass(eq=False)
class ProcessGroup:
    """Exchanges Python objects between the ranks. Every rank must make the same calls, in the same order.

    Gradients do not pass through here: DeepSpeed reduces them over torch's default group.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _control_group: Any = None  # over gloo, so that a waiting rank does not keep its GPU busy
    _has_finished: bool = False

    @classmethod
    def join(cls) -> "ProcessGroup":
        """Connects to the ranks that the launcher's environment variables name, and selects this rank's GPU."""
        os.environ.update(slurm_variables(os.environ))
        size = int(os.environ.get("WORLD_SIZE", 1))
        if size == 1:
            return cls()

        rank = int(os.environ["RANK"])
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
        _take_share_of_host(local_rank, local_size)

        try:
            if not dist.is_initialized():
                dist.init_process_group(backend())
            control_group = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"Rank {rank} of {size} cannot join the others: {first_line(error)}\n"
                "Check MASTER_ADDR and MASTER_PORT; on a host with several networks, set GLOO_SOCKET_IFNAME."
            ) from error

        process_group = cls(rank, size, local_rank, local_size, control_group)
        # At exit and not after each command, because the jobs of a sweep share the default group.
        atexit.register(process_group._destroy)
        return process_group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with _explaining_lost_rank():
                dist.all_gather_object(values, value, group=self._control_group)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. Every rank gets its result, or its `UserError` or `OSError`."""
        if self.size == 1:
            return work()

        results = [_MainRankResult()]
        if self.is_main:
            try:
                results[0] = _MainRankResult(value=work())
            except (UserError, OSError) as error:
                results[0] = _MainRankResult(error=error)
        with _explaining_lost_rank():
            dist.broadcast_object_list(results, src=0, group=self._control_group)

        if results[0].error:
            raise results[0].error
        return results[0].value

    def require_distinct_gpus(self, device: torch.device) -> None:
        """Checks that each rank has its own GPU and that NCCL works. Training, which needs both, may be hours away."""
        uuids = set(self.gather(str(torch.cuda.get_device_properties(device).uuid)))
        require(len(uuids) == self.size, f"{self.size} ranks share {len(uuids)} GPU(s). Start one rank for each GPU.")
        dist.all_reduce(torch.zeros(1, device=device))

    def finish(self) -> None:
        """Waits until every rank has done its work, so that none closes a connection that another still reads."""
        self.barrier()
        self._has_finished = True

    def _destroy(self) -> None:
        """Ends gloo's threads before Python shuts down.

        A thread that frees a collective's tensors during the shutdown cannot take the GIL, and aborts the process.
        """
        # The threads are joined when the last reference to their group goes, at the end of this method.
        control_group = self._control_group
        self._control_group = None
        if not dist.is_initialized():
            return

        if self._has_finished:
            dist.destroy_process_group()
        else:
            # After a failure another rank may be inside an NCCL collective, and destroying that group would hang.
            dist.destroy_process_group(control_group)


SINGLE_PROCESS = ProcessGroup()


def backend() -> str:
    """Returns the backend of torch's default group."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def _take_share_of_host(local_rank: int, local_size: int) -> None:
    """Gives this rank its share of the host's cores, and one of its GPUs."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores_per_rank = (os.cpu_count() or 1) // local_size
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores_per_rank)))
    if torch.cuda.is_available():
        # SLURM may show each task only its own GPU.
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


@contextmanager
def _explaining_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(LOST_RANK) from error

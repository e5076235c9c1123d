"""Runs Muon on a drafter's hidden matrices, beside AdamW on its other weights.

Muon's update is the orthogonalised momentum, which ZeRO's flat shards cannot give. So these matrices stay out of
DeepSpeed's engine. Each has one owning rank, which receives its summed gradient, keeps its momentum, and broadcasts the
new weights.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.distributed.process_group import ProcessGroup
from specalign.drafters.common.scoring import LossOutput
from specalign.training.optimiser import Optimiser, moment_key
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings

_MOMENTUM_KEY = "momentum"  # in the resume state
_UPDATE_RMS = 0.2  # about that of AdamW, so that one learning rate means the same in both
_MAX_WEIGHT_DECAY = 1.0  # so that a short or gentle training does not lose more of its start than it can learn

# The quintic Newton-Schulz iteration of Jordan et al. (2024), which takes every singular value to roughly 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NUM_ITERATIONS = 5
_EPSILON = 1e-20


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximates U V^T for each matrix U S V^T of a batch [matrices, rows, columns], with products in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = (wide / (torch.linalg.matrix_norm(wide, keepdim=True) + _EPSILON)).to(dtype)

    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_NUM_ITERATIONS):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    return (wide.mT if is_tall else wide).float()


def orthogonalise_blocks(matrix: Tensor, block_size: int | None, dtype: torch.dtype) -> Tensor:
    """Orthogonalises each block of rows alone, which costs in proportion to `block_size`. None takes all the rows."""
    num_rows, num_columns = matrix.shape
    block_size = min(block_size or num_rows, num_rows)
    # Rows of zeros fill the last block, and change nothing in it.
    blocks = F.pad(matrix, (0, 0, 0, -num_rows % block_size)).view(-1, block_size, num_columns)
    return orthogonalise(blocks, dtype).flatten(0, 1)[:num_rows]


def has_muon_state(state: dict[str, Tensor]) -> bool:
    """Returns whether a resume state was written by Muon."""
    return any(key.startswith(moment_key(_MOMENTUM_KEY, "")) for key in state)


def assign_owners(matrices: dict[str, nn.Parameter], num_ranks: int) -> dict[str, int]:
    """Gives each matrix, the largest first, to the rank that has the least work so far."""
    costs = {name: matrix.numel() for name, matrix in matrices.items()}
    loads = [0] * num_ranks
    owners = {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += costs[name]
    return owners


class MuonOptimiser(Optimiser):
    """Updates `matrices`, and leaves the other weights to `adamw`. The two clip their gradients apart."""

    def __init__(
        self,
        matrices: dict[str, nn.Parameter],
        adamw: Optimiser,
        settings: TrainSettings,
        process_group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        self._matrices = matrices
        self._adamw = adamw
        self._settings = settings
        self._process_group = process_group
        self._dtype = dtype
        self._weight_decay = 0.0
        self.description = adamw.description

        self._owners = assign_owners(matrices, process_group.size)
        self._momenta = {
            name: torch.zeros_like(matrices[name])
            for name, owner in self._owners.items()
            if owner == process_group.rank
        }
        self._broadcast_weights()

    def follow(self, schedule: Schedule) -> None:
        """Sets the weight decay from the length of the training. A fixed one would erase the start of a long one."""
        peak = schedule.peak_learning_rate * self._settings.muon_rate_factor
        self._weight_decay = min(_MAX_WEIGHT_DECAY, self._settings.muon_total_decay / (peak * schedule.num_steps))

    def accumulate(self, compute_loss: Callable[[], LossOutput], scale: float) -> LossOutput:
        return self._adamw.accumulate(compute_loss, scale)

    def step(self, learning_rate: float, loss_is_finite: bool) -> float:
        gradients = self._collect_gradients()
        own_norm = float(torch.nn.utils.get_total_norm(list(gradients.values())))
        norm = math.hypot(*self._process_group.gather(own_norm))

        adamw_norm = self._adamw.step(learning_rate, loss_is_finite and math.isfinite(norm))
        if math.isnan(adamw_norm):
            return math.nan

        clipping = min(1.0, self._settings.max_grad_norm / (norm + _EPSILON))
        for name, gradient in gradients.items():
            self._update(name, gradient.mul_(clipping), learning_rate * self._settings.muon_rate_factor)
        self._broadcast_weights()
        return math.hypot(norm, adamw_norm)

    def _collect_gradients(self) -> dict[str, Tensor]:
        """Takes the gradients from the matrices, and returns those that this rank owns, combined over all ranks."""
        num_ranks = self._process_group.size
        gradients = {}
        for name, matrix in self._matrices.items():
            gradient = torch.zeros_like(matrix) if matrix.grad is None else matrix.grad
            matrix.grad = None
            if num_ranks > 1:
                # The loss is scaled for DeepSpeed's engine, which takes the mean over the ranks.
                dist.reduce(gradient.div_(num_ranks), dst=self._owners[name])
            if name in self._momenta:
                gradients[name] = gradient
        return gradients

    @torch.no_grad()
    def _update(self, name: str, gradient: Tensor, learning_rate: float) -> None:
        settings = self._settings
        momentum = self._momenta[name].lerp_(gradient, 1 - settings.muon_momentum)
        with_nesterov = gradient.lerp_(momentum, settings.muon_momentum)
        update = orthogonalise_blocks(with_nesterov, settings.muon_block_size, self._dtype)
        update *= _UPDATE_RMS * update.numel() ** 0.5 / (update.norm() + _EPSILON)

        matrix = self._matrices[name]
        matrix.mul_(1 - learning_rate * self._weight_decay).sub_(update, alpha=learning_rate)

    def _broadcast_weights(self) -> None:
        if self._process_group.size > 1:
            for name, matrix in self._matrices.items():
                dist.broadcast(matrix.detach(), src=self._owners[name])

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        with self._adamw.gathered_weights():
            yield

    def moments(self) -> dict[str, Tensor]:
        moments = self._adamw.moments()
        for name, matrix in self._matrices.items():
            momentum = self._momenta[name] if name in self._momenta else torch.empty_like(matrix)
            if self._process_group.size > 1:
                dist.broadcast(momentum, src=self._owners[name])
            if self._process_group.is_main:
                moments[moment_key(_MOMENTUM_KEY, name)] = momentum.to("cpu", copy=True)
        return moments

    def restore(self, moments: dict[str, Tensor], num_updates: int) -> None:
        self._adamw.restore(moments, num_updates)
        for name, momentum in self._momenta.items():
            momentum.copy_(moments[moment_key(_MOMENTUM_KEY, name)])

    def close(self) -> None:
        self._momenta.clear()
        self._adamw.close()

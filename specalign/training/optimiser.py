"""Runs AdamW in one process. `zero.py` makes the same updates over several."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from specalign.drafters.common.scoring import LossOutput
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")  # the keys of AdamW's state for one parameter
BETAS = (0.9, 0.95)


def decay_groups(parameters: dict[str, nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    """Returns AdamW's parameter groups. Matrices decay, and biases and norm weights do not."""
    matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters.values() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def moment_key(moment: str, parameter_name: str) -> str:
    """Returns the name of a moment's tensor in the resume state."""
    return f"{moment}/{parameter_name}"


class Optimiser:
    """Accumulates gradients, clips them and applies AdamW. It skips a step whose loss or gradient is not finite."""

    description = "single"  # for the log and the checkpoint's manifest

    def __init__(self, parameters: dict[str, nn.Parameter], settings: TrainSettings) -> None:
        self._parameters = parameters
        self._max_grad_norm = settings.max_grad_norm
        self._adam = torch.optim.AdamW(decay_groups(parameters, settings.weight_decay), betas=BETAS, fused=True)

    def follow(self, schedule: Schedule) -> None:
        """Receives the schedule, before the steps that it governs."""

    def accumulate(self, compute_loss: Callable[[], LossOutput], scale: float) -> LossOutput:
        """Runs `compute_loss`, and adds the gradient of `scale` times the loss. The gradients of all ranks add up."""
        output = compute_loss()
        (output.loss * scale).backward()
        return output

    def step(self, learning_rate: float, loss_is_finite: bool) -> float:
        """Updates the weights, clears the gradients, and returns their norm before clipping.

        A skipped step returns NaN, and leaves the weights and moments unchanged.
        """
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._max_grad_norm)
        is_finite = loss_is_finite and bool(grad_norm.isfinite())
        if is_finite:
            self._set_learning_rate(learning_rate)
            self._adam.step()

        self._adam.zero_grad()
        return float(grad_norm) if is_finite else torch.nan

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Returns a context in which no weight is sharded, so that the drafter can be validated and saved."""
        yield

    def moments(self) -> dict[str, Tensor]:
        """Returns AdamW's moments, unsharded and on the CPU, so that any strategy and number of ranks can load them."""
        moments = {}
        for name, parameter in self._parameters.items():
            state = self._adam.state[parameter]  # empty until the parameter's first update
            for moment in MOMENTS:
                moments[moment_key(moment, name)] = state[moment].cpu() if state else torch.zeros(parameter.shape)
        return moments

    def restore(self, moments: dict[str, Tensor], num_updates: int) -> None:
        """Loads what `moments` returned. AdamW's bias correction needs `num_updates`, which omits skipped steps."""
        for name, parameter in self._parameters.items():
            state = {moment: moments[moment_key(moment, name)].to(parameter.device, copy=True) for moment in MOMENTS}
            state["step"] = torch.tensor(float(num_updates), device=parameter.device)
            self._adam.state[parameter] = state

    def close(self) -> None:
        """Frees the moments."""
        self._adam.state.clear()

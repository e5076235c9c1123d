"""AdamW in one process. `zero.py` gives the same steps over several."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from specalign.drafters.module import LossOutput
from specalign.training.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
BETAS = (0.9, 0.95)


def decay_groups(parameters: dict[str, nn.Parameter], weight_decay: float) -> list[dict]:
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class Optimiser:
    description = "single"

    def __init__(self, parameters: dict[str, nn.Parameter], settings: TrainSettings) -> None:
        self._parameters, self._max_norm = parameters, settings.max_grad_norm
        self._adam = torch.optim.AdamW(decay_groups(parameters, settings.weight_decay), betas=BETAS, fused=True)

    def accumulate(self, compute: Callable[[], LossOutput], scale: float) -> LossOutput:
        """Adds the gradient of `scale` times the loss. The gradients of all ranks add up."""
        outcome = compute()
        (outcome.loss * scale).backward()
        return outcome

    def step(self, learning_rate: float, loss_is_finite: bool) -> float:
        """Returns the gradient's norm; NaN if the step was skipped, which leaves weights and moments alone."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        is_sound = loss_is_finite and bool(norm.isfinite())
        if is_sound:
            for group in self._adam.param_groups:
                group["lr"] = learning_rate
            self._adam.step()
        self._adam.zero_grad()
        return float(norm) if is_sound else torch.nan

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """The drafter can be run and saved inside."""
        yield

    def moments(self) -> dict[str, Tensor]:
        """Whole and on the CPU, as `<moment>/<weight>`; they do not depend on the strategy or the ranks."""
        state = self._adam.state
        return {
            f"{moment}/{name}": state[p][moment].cpu() if state[p] else torch.zeros(p.shape)
            for name, p in self._parameters.items()
            for moment in MOMENTS
        }

    def restore(self, moments: dict[str, Tensor], num_updates: int) -> None:
        for name, p in self._parameters.items():
            self._adam.state[p] = {moment: moments[f"{moment}/{name}"].to(p.device, copy=True) for moment in MOMENTS}
            self._adam.state[p]["step"] = torch.tensor(float(num_updates), device=p.device)

    def close(self) -> None:
        self._adam.state.clear()

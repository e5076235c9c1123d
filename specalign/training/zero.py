"""AdamW under DeepSpeed's ZeRO-2 or ZeRO-3, started through accelerate.

Weights stay fp32 and the objective autocasts, as in one process. The engine sees only the weights that train, so it
holds nothing of the target, and a method needs no ZeRO code of its own.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from specalign.distributed.process_group import ProcessGroup, backend
from specalign.drafters.module import LossOutput
from specalign.training.optimiser import BETAS, MOMENTS, Optimiser, decay_groups
from specalign.training.settings import TrainSettings
from specalign.utils.errors import UserError, first_line, require

BUCKET_SIZE = 50_000_000  # gradient entries that are reduced at once


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        import deepspeed
    except Exception as error:  # it probes compilers and drivers as it loads
        raise UserError(
            f"DeepSpeed does not load: {first_line(error)}\nRepair its installation, or use train.strategy=single."
        ) from error
    # Only inference uses this op. Building it needs a compiler, and a kill during the build leaves a stale lock.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\..* is deprecated", FutureWarning)
    return deepspeed


class _Weights(nn.Module):
    """ZeRO-3 gathers a module's own weights around its passes. All are this one's, so it gathers them together."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            self.register_parameter(name.replace(".", "/"), parameter)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class _SkippingAdamW(torch.optim.AdamW):
    """Not every DeepSpeed release looks for NaN in fp32. Skipping here still lets it clear the gradients."""

    skips = False

    def step(self, closure: Any = None) -> Any:
        return None if self.skips else super().step(closure)


class ZeroOptimiser(Optimiser):
    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: TrainSettings, process_group: ProcessGroup, num_passes: int
    ) -> None:
        device = next(iter(parameters.values())).device
        self._deepspeed = import_deepspeed(device)
        self._parameters, self._process_group, self._num_passes, self._num_done = (
            parameters,
            process_group,
            num_passes,
            0,
        )
        self._stage = int(settings.strategy.removeprefix("zero"))
        self._adam = _SkippingAdamW(decay_groups(parameters, settings.weight_decay), betas=BETAS, fused=True)
        self._engine = _start(_Weights(parameters), self._adam, self._config(settings), device)
        require(
            isinstance(self._engine, self._deepspeed.DeepSpeedEngine)
            and (self._engine.zero_optimization_stage(), self._engine.world_size) == (self._stage, process_group.size),
            f"accelerate did not start DeepSpeed's ZeRO-{self._stage} on {process_group.size} rank(s). Launch without --cpu, "
            "and with no ACCELERATE_* variables of your own.",
        )
        kinds = f"{type(self._engine).__name__} with {type(self._engine.optimizer).__name__}"
        offloaded = ", offloaded to the CPU" if settings.offload_optimizer else ""
        self.description = f"{settings.strategy} on {process_group.size} rank(s) ({kinds}{offloaded})"
        # Stays 0 unless a gradient is not finite. One number, so that the host waits for the device once a step.
        self._fault = torch.zeros((), device=device)
        for parameter in parameters.values():
            parameter.register_hook(self._inspect)
        self._prime()

    def _config(self, settings: TrainSettings) -> dict[str, Any]:
        size = sum(parameter.numel() for parameter in self._parameters.values())
        zero = {
            "stage": self._stage,
            "offload_optimizer": {"device": "cpu" if settings.offload_optimizer else "none"},
            # The default is 2 GB, however small the drafter.
            "reduce_bucket_size": min(size + 1024, BUCKET_SIZE),
            "stage3_param_persistence_threshold": 0,
            "memory_efficient_linear": False,
        }
        return {
            "zero_optimization": zero,
            # Its own CPU optimiser would be compiled on every node, and could not skip a step.
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": settings.max_grad_norm,
            "gradient_accumulation_steps": self._num_passes,
            "train_micro_batch_size_per_gpu": 1,
            "train_batch_size": self._num_passes * self._process_group.size,
        }

    def _inspect(self, gradient: Tensor) -> None:
        self._fault += gradient.sum() * 0

    def _prime(self) -> None:
        """AdamW makes its moments in its first step. One that changes nothing lets them be read and written at once."""
        # ZeRO-2 looks for the moments of all groups as soon as the first group has stepped.
        for flat in (flat for group in self._adam.param_groups for flat in group["params"] if self._stage == 2):
            self._adam.state[flat] = {moment: torch.zeros_like(flat) for moment in MOMENTS}
            self._adam.state[flat]["step"] = torch.zeros((), device=flat.device)
        for _ in range(self._num_passes):
            self._backward(lambda: torch.stack([parameter.sum() * 0 for parameter in self._parameters.values()]).sum())
        self.step(0.0, loss_is_finite=True)
        self._set_num_updates(0)

    def accumulate(self, compute: Callable[[], LossOutput], scale: float) -> LossOutput:
        outcomes = []

        def loss() -> Tensor:
            outcomes.append(compute())
            # The engine averages over passes and ranks.
            return outcomes[0].loss * (scale * self._num_passes * self._process_group.size)

        self._backward(loss)
        return outcomes[0]

    def _backward(self, loss: Callable[[], Tensor]) -> None:
        self._engine.backward(self._engine(loss))
        self._num_done += 1
        if self._num_done < self._num_passes:
            self._engine.step()  # only counts the pass

    def step(self, learning_rate: float, loss_is_finite: bool) -> float:
        is_sound = all(self._process_group.gather(loss_is_finite and bool(self._fault.isfinite())))
        self._adam.skips = not is_sound  # type: ignore[attr-defined]
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        self._fault.zero_()
        self._num_done = 0
        is_sound = is_sound and not self._engine.optimizer.overflow  # finite gradients whose norm is not
        return float(self._engine.get_global_grad_norm()) if is_sound else torch.nan

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        with self._deepspeed.zero.GatheredParameters(list(self._parameters.values()), enabled=self._stage == 3):
            yield

    def moments(self) -> dict[str, Tensor]:
        moments = {}
        for name, parameter in self._parameters.items():
            for moment in MOMENTS:
                whole = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
                if self._process_group.is_main:
                    moments[f"{moment}/{name}"] = whole.to("cpu", copy=True)
        return moments

    def restore(self, moments: dict[str, Tensor], num_updates: int) -> None:
        utils, process_group = self._deepspeed.utils, self._process_group
        for name, parameter in self._parameters.items():
            for moment in MOMENTS:
                whole = moments[f"{moment}/{name}"].flatten()
                if self._stage == 2:
                    utils.safe_set_full_optimizer_state(parameter, whole, moment)
                else:
                    # The setter for whole tensors fails where the ranks do not divide the size.
                    own = F.pad(whole, (0, -len(whole) % process_group.size)).chunk(process_group.size)[
                        process_group.rank
                    ]
                    utils.safe_set_local_optimizer_state(parameter, own, moment)
        self._set_num_updates(num_updates)

    def _set_num_updates(self, count: int) -> None:
        for state in filter(None, self._adam.state.values()):
            state["step"].fill_(count)

    def close(self) -> None:
        self._engine.destroy()
        super().close()


def _start(module: nn.Module, adam: torch.optim.Optimizer, config: dict[str, Any], device: torch.device) -> Any:
    if not dist.is_initialized():
        dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
    # DeepSpeed takes this for the number of the card, and a scheduler may show each task only its own.
    os.environ["LOCAL_RANK"] = str(device.index or 0) if device.type == "cuda" else os.environ.get("LOCAL_RANK", "0")
    # accelerate allows one engine a process, and a command may train several drafters.
    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    engine, _ = Accelerator(deepspeed_plugin=plugin, mixed_precision="no").prepare(module, adam)
    # accelerate has told transformers about ZeRO-3, which would then split every model that is loaded later.
    unset_hf_deepspeed_config()
    return engine

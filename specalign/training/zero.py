"""Runs AdamW under DeepSpeed's ZeRO-2 or ZeRO-3, which is started through accelerate.

The weights stay in fp32 and the loss is autocast, as in one process. DeepSpeed's engine sees only the weights that are
trained, so it holds nothing of the target, and a method needs no ZeRO code.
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
from specalign.drafters.common.scoring import LossOutput
from specalign.training.optimiser import BETAS, MOMENTS, Optimiser, decay_groups, moment_key
from specalign.training.settings import TrainSettings
from specalign.utils.errors import UserError, first_line, require

BUCKET_SIZE = 50_000_000  # the most gradient entries that are reduced at once
_BUCKET_MARGIN = 1024  # entries beyond a small drafter's size, so that all its gradients fit in one bucket


def import_deepspeed(device: torch.device) -> Any:
    """Imports DeepSpeed for this kind of device, quietens it, and returns the module."""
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


class _TrainedWeights(nn.Module):
    """Presents all trained weights to DeepSpeed as those of one module, whose forward pass computes the loss.

    ZeRO-3 gathers a module's direct parameters around its passes, so here it gathers all the weights together.
    """

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            self.register_parameter(name.replace(".", "/"), parameter)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


class _SkippableAdamW(torch.optim.AdamW):
    """Skips its update while `should_skip` is set, and so lets DeepSpeed's step still clear the gradients.

    Not every DeepSpeed release checks fp32 gradients for NaN itself.
    """

    should_skip = False

    def step(self, closure: Any = None) -> Any:
        return None if self.should_skip else super().step(closure)


class ZeroOptimiser(Optimiser):
    """Shards the gradients and moments over the ranks, and with ZeRO-3 the weights too."""

    _adam: _SkippableAdamW

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: TrainSettings,
        process_group: ProcessGroup,
        num_micro_batches: int,
    ) -> None:
        device = next(iter(parameters.values())).device
        self._deepspeed = import_deepspeed(device)
        self._parameters = parameters
        self._process_group = process_group
        self._num_micro_batches = num_micro_batches  # in each step, on each rank
        self._num_accumulated = 0  # the micro-batches so far in this step
        self._stage = int(settings.strategy.removeprefix("zero"))

        self._adam = _SkippableAdamW(decay_groups(parameters, settings.weight_decay), betas=BETAS, fused=True)
        self._engine = _start_engine(_TrainedWeights(parameters), self._adam, self._engine_config(settings), device)
        self._check_engine()
        self.description = self._describe(settings)

        # This stays 0 unless a gradient is not finite. It is one number, so the host reads the device once a step.
        self._nan_flag = torch.zeros((), device=device)
        for parameter in parameters.values():
            parameter.register_hook(self._flag_if_not_finite)
        self._create_moments()

    def _engine_config(self, settings: TrainSettings) -> dict[str, Any]:
        num_weights = sum(parameter.numel() for parameter in self._parameters.values())
        zero_config = {
            "stage": self._stage,
            "offload_optimizer": {"device": "cpu" if settings.offload_optimizer else "none"},
            # The default is 2 GB, however small the drafter.
            "reduce_bucket_size": min(num_weights + _BUCKET_MARGIN, BUCKET_SIZE),
            "stage3_param_persistence_threshold": 0,
            "memory_efficient_linear": False,
        }
        return {
            "zero_optimization": zero_config,
            # DeepSpeed's CPU optimiser would be compiled on every node, and could not skip a step.
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": settings.max_grad_norm,
            "gradient_accumulation_steps": self._num_micro_batches,
            "train_micro_batch_size_per_gpu": 1,
            "train_batch_size": self._num_micro_batches * self._process_group.size,
        }

    def _check_engine(self) -> None:
        num_ranks = self._process_group.size
        require(
            isinstance(self._engine, self._deepspeed.DeepSpeedEngine)
            and self._engine.zero_optimization_stage() == self._stage
            and self._engine.world_size == num_ranks,
            f"accelerate did not start DeepSpeed's ZeRO-{self._stage} on {num_ranks} rank(s). Launch without --cpu, "
            "and with no ACCELERATE_* variables of your own.",
        )

    def _describe(self, settings: TrainSettings) -> str:
        details = f"{type(self._engine).__name__} with {type(self._engine.optimizer).__name__}"
        if settings.offload_optimizer:
            details += ", offloaded to the CPU"
        return f"{settings.strategy} on {self._process_group.size} rank(s) ({details})"

    def _flag_if_not_finite(self, gradient: Tensor) -> None:
        self._nan_flag += gradient.sum() * 0  # infinity times 0 is NaN too

    def _create_moments(self) -> None:
        """Takes a step that changes nothing, since AdamW creates its moments then and `restore` needs them to exist."""
        if self._stage == 2:
            # ZeRO-2 looks for the moments of all groups as soon as the first group has stepped.
            for group in self._adam.param_groups:
                for flat_shard in group["params"]:
                    state = {moment: torch.zeros_like(flat_shard) for moment in MOMENTS}
                    state["step"] = torch.zeros((), device=flat_shard.device)
                    self._adam.state[flat_shard] = state

        def zero_loss() -> Tensor:
            return torch.stack([parameter.sum() * 0 for parameter in self._parameters.values()]).sum()

        for _ in range(self._num_micro_batches):
            self._forward_and_backward(zero_loss)
        self.step(learning_rate=0.0, loss_is_finite=True)
        self._set_num_updates(0)

    def accumulate(self, compute_loss: Callable[[], LossOutput], scale: float) -> LossOutput:
        outputs = []  # the engine's forward pass returns only the loss

        def scaled_loss() -> Tensor:
            output = compute_loss()
            outputs.append(output)
            # The engine averages over micro-batches and ranks, where a sum is wanted.
            return output.loss * (scale * self._num_micro_batches * self._process_group.size)

        self._forward_and_backward(scaled_loss)
        return outputs[0]

    def _forward_and_backward(self, compute_loss: Callable[[], Tensor]) -> None:
        self._engine.backward(self._engine(compute_loss))
        self._num_accumulated += 1
        if self._num_accumulated < self._num_micro_batches:
            self._engine.step()  # before the last micro-batch, this only advances the engine's count

    def step(self, learning_rate: float, loss_is_finite: bool) -> float:
        is_finite_here = loss_is_finite and bool(self._nan_flag.isfinite())
        is_finite = all(self._process_group.gather(is_finite_here))
        self._adam.should_skip = not is_finite
        self._set_learning_rate(learning_rate)
        self._engine.step()

        self._nan_flag.zero_()
        self._num_accumulated = 0
        # The norm of finite gradients can still overflow.
        if not is_finite or self._engine.optimizer.overflow:
            return torch.nan
        return float(self._engine.get_global_grad_norm())

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        with self._deepspeed.zero.GatheredParameters(list(self._parameters.values()), enabled=self._stage == 3):
            yield

    def moments(self) -> dict[str, Tensor]:
        """Gathers the moments on rank 0. Every rank must call it, and the others receive an empty dict."""
        moments = {}
        for name, parameter in self._parameters.items():
            for moment in MOMENTS:
                gathered = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
                if self._process_group.is_main:
                    moments[moment_key(moment, name)] = gathered.to("cpu", copy=True)
        return moments

    def restore(self, moments: dict[str, Tensor], num_updates: int) -> None:
        for name, parameter in self._parameters.items():
            for moment in MOMENTS:
                values = moments[moment_key(moment, name)].flatten()
                if self._stage == 2:
                    self._deepspeed.utils.safe_set_full_optimizer_state(parameter, values, moment)
                else:
                    # With ZeRO-3, the setter for full tensors fails if the number of ranks does not divide their size.
                    self._deepspeed.utils.safe_set_local_optimizer_state(parameter, self._local_shard(values), moment)
        self._set_num_updates(num_updates)

    def _local_shard(self, values: Tensor) -> Tensor:
        """Returns this rank's part of a flat tensor, which is padded so that all parts are of one size."""
        num_ranks = self._process_group.size
        padded = F.pad(values, (0, -len(values) % num_ranks))
        return padded.chunk(num_ranks)[self._process_group.rank]

    def _set_num_updates(self, count: int) -> None:
        for state in self._adam.state.values():
            if state:
                state["step"].fill_(count)

    def close(self) -> None:
        self._engine.destroy()
        super().close()


def _start_engine(module: nn.Module, adam: torch.optim.Optimizer, config: dict[str, Any], device: torch.device) -> Any:
    """Wraps the module and its optimiser in a DeepSpeed engine. A single process gets a process group of one."""
    if not dist.is_initialized():
        dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)

    # DeepSpeed takes LOCAL_RANK for the GPU's index, but SLURM may show each task only one GPU.
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index or 0)
    else:
        os.environ.setdefault("LOCAL_RANK", "0")

    # accelerate allows one engine in a process, and a command may train several drafters.
    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="no")
    engine, _ = accelerator.prepare(module, adam)

    # accelerate has told transformers about ZeRO-3, which would then shard every model that is loaded later.
    unset_hf_deepspeed_config()
    return engine

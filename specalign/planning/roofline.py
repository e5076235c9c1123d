"""Estimates unit costs from a device's arithmetic and memory bandwidth. No GPU has checked these estimates."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from specalign.config.gpus import GPU_MODELS
from specalign.decoding.shapes import DraftShape
from specalign.planning.generation import CPU_BATCH_SIZE, batch_size_that_fits
from specalign.planning.hardware import Hardware
from specalign.planning.planned_run import PlannedDrafter, PlannedRun
from specalign.planning.rates import DrafterRates, Rates
from specalign.target.sizes import active_weights, count_weights, estimate_cache_sizes, weight_bytes
from specalign.utils.machine import describe_hardware

# The shares of a data sheet's peaks that a model's passes are assumed to reach.
_FLOPS_SHARE = 0.45
_BANDWIDTH_SHARE = 0.75
# The share of a large matrix product's rate, for a device that was timed.
_TIMED_FLOPS_SHARE = 0.7

_MAX_WEIGHT_SHARE = 0.75  # of the memory of the GPUs that hold one copy of the target
DISK_BYTES_PER_SECOND = 1e9
_PROCESS_START_SECONDS = 6  # for importing torch and transformers
_VLLM_START_SECONDS = 90  # for compiling, and capturing graphs
_COMPILE_SECONDS = 60  # of a training step on a GPU
_ASSUMED_ACCEPTED_LENGTH = 2.0
_LONG_PASS_TOKENS = 2048


@dataclass(frozen=True)
class DeviceSpeed:
    """Gives the rates that one device sustains."""

    description: str
    flops: float
    bytes_per_second: float

    @classmethod
    def of_gpu(cls, name: str) -> "DeviceSpeed":
        gpu = GPU_MODELS[name]
        description = (
            f"{_FLOPS_SHARE:.0%} of the {gpu.teraflops:g} TFLOP/s and {_BANDWIDTH_SHARE:.0%} of the "
            f"{gpu.terabytes_per_second:g} TB/s of one {gpu.title}"
        )
        return cls(description, _FLOPS_SHARE * gpu.teraflops * 1e12, _BANDWIDTH_SHARE * gpu.terabytes_per_second * 1e12)

    @classmethod
    def of_device(cls, device: torch.device, dtype: torch.dtype) -> "DeviceSpeed":
        """Times a matrix product and a sum, in well under a second."""
        is_gpu = device.type == "cuda"
        size = 4096 if is_gpu else 512
        # A CPU may only emulate 16 bits.
        matrix = torch.ones(size, size, device=device, dtype=dtype if is_gpu else torch.float32)
        vector = torch.ones(1 << 25, device=device)

        flops = _TIMED_FLOPS_SHARE * 2 * size**3 / _fastest(lambda: (matrix @ matrix)[0, 0])
        bytes_per_second = vector.nbytes / _fastest(vector.sum)
        name = describe_hardware(device)["device"]
        return cls(
            f"{flops / 1e9:,.0f} GFLOP/s and {bytes_per_second / 1e9:,.0f} GB/s on {name}", flops, bytes_per_second
        )

    def seconds(self, flops: float, num_bytes: float) -> float:
        return max(flops / self.flops, num_bytes / self.bytes_per_second)


def _fastest(compute: Callable[[], torch.Tensor]) -> float:
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        float(compute())  # reading the result waits for a GPU
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def estimate_rates(run: PlannedRun, hardware: Hardware, speed: DeviceSpeed) -> Rates:
    """Takes every answer to reach its length limit, and every pass to run at the device's sustained rates."""
    target = _TargetPasses(run, hardware, speed)
    corpus = run.corpus
    in_vllm = run.config.target.runs_in_vllm

    # In training, vLLM has GPUs of its own beside those of the ranks.
    num_devices = hardware.num_ranks + (target.num_devices if in_vllm and not hardware.is_cpu else 0)
    num_copies = max(1, num_devices // target.num_devices)

    batch_size = target.batch_size()
    prefill = target.seconds(round(corpus.mean_prompt_length), num_sequences=1)
    decoding = corpus.answer_length * target.seconds(batch_size, batch_size) / batch_size
    per_token = target.seconds(_LONG_PASS_TOKENS, num_sequences=1) / _LONG_PASS_TOKENS
    loading = target.num_bytes / DISK_BYTES_PER_SECOND
    return Rates(
        basis=f"estimated from {speed.description}",
        is_measured=False,
        num_ranks=hardware.num_ranks,
        num_gpus=0 if hardware.is_cpu else num_devices,
        load=loading + (_VLLM_START_SECONDS if in_vllm else 0),
        per_answer=(corpus.mean_prompt_length * per_token + decoding) / num_copies,
        answer_length=corpus.answer_length,
        per_recomputed_token=per_token / (1 if in_vllm else num_copies),
        prefill=prefill,
        plain_step=target.seconds(1, num_sequences=1),
        per_audited_answer=per_token * (corpus.mean_prompt_length + run.config.eval.max_new_tokens),
        drafters={drafter.method: _drafter_rates(run, drafter, hardware, speed, target) for drafter in run.drafters},
    )


class _TargetPasses:
    """Estimates the passes of one copy of the target, over as many devices as it needs."""

    def __init__(self, run: PlannedRun, hardware: Hardware, speed: DeviceSpeed) -> None:
        self._run = run
        self._hardware = hardware
        self._speed = speed
        self.num_bytes = weight_bytes(run.target, hardware.dtype) / (2 if hardware.packs_bf16 else 1)
        self._cache_sizes = estimate_cache_sizes(run.target, hardware.dtype)

        num_needed = self.num_bytes / (_MAX_WEIGHT_SHARE * hardware.memory_bytes)
        self.num_devices = 1 if hardware.is_cpu else 2 ** math.ceil(math.log2(max(1, num_needed)))

    def batch_size(self) -> int:
        run = self._run
        if run.config.generate.batch_size or self._hardware.is_cpu:
            return min(run.config.generate.batch_size or CPU_BATCH_SIZE, run.corpus.num_examples)

        free_bytes = self.num_devices * self._hardware.memory_bytes - self.num_bytes
        length = round(run.corpus.mean_prompt_length) + run.corpus.answer_length
        return min(
            batch_size_that_fits(run.target, self._hardware.dtype, free_bytes, length, 0), run.corpus.num_examples
        )

    def seconds(self, num_tokens: int, num_sequences: int) -> float:
        target = self._run.target
        corpus = self._run.corpus
        context = corpus.mean_prompt_length + corpus.answer_length / 2
        cache = num_sequences * (context * self._cache_sizes.per_token + self._cache_sizes.recurrent)
        weights = self.num_bytes * active_weights(target, num_tokens) / count_weights(target).total
        return self._speed.seconds(2 * active_weights(target) * num_tokens, weights + cache) / self.num_devices


def _drafter_rates(
    run: PlannedRun, drafter: PlannedDrafter, hardware: Hardware, speed: DeviceSpeed, target: _TargetPasses
) -> DrafterRates:
    sizes = drafter.sizes
    config = run.target.text_config
    loss_vocab_size = min(run.config.train.loss_vocab_size or config.vocab_size, config.vocab_size)

    # The loss runs the drafter's head and the target's over its sample of the vocabulary, and no more of either.
    head = config.hidden_size * min(sizes.vocab_size, loss_vocab_size)
    body = max(sizes.held - config.hidden_size * sizes.vocab_size, sizes.trained / 2)
    forward = 2 * (sizes.training_passes * (body + head) + config.hidden_size * loss_vocab_size)
    per_trained_token = 3 * forward / speed.flops / hardware.num_ranks

    itemsize = 2 if hardware.packs_bf16 else hardware.dtype.itemsize
    one_pass = speed.seconds(2 * sizes.exported, itemsize * sizes.exported)
    rounds = {
        str(shape): target.seconds(shape.num_nodes + 1, 1) + one_pass * (1 if sizes.drafts_in_one_pass else shape.depth)
        for shape in fixed_shapes(run)
    }
    return DrafterRates(
        setup=1 if hardware.is_cpu else _COMPILE_SECONDS,
        per_trained_token=per_trained_token,
        per_validated_token=per_trained_token / 2,
        save=(4 * sizes.saved + 12 * sizes.trained) / DISK_BYTES_PER_SECOND,
        load=4 * sizes.exported / DISK_BYTES_PER_SECOND,
        rounds=rounds,
        export=_PROCESS_START_SECONDS + 16 * (sizes.exported + sizes.other_layouts) / DISK_BYTES_PER_SECOND,
        accepted_length=_ASSUMED_ACCEPTED_LENGTH,
    )


def fixed_shapes(run: PlannedRun) -> list[DraftShape]:
    """Returns the chain of `eval.chain_length`, and then the other shapes of constant size that evaluation may time."""
    return [shape for shape in run.config.evaluation_shapes if shape.has_constant_size]

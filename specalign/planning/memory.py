"""Estimates the peak memory of one rank in each phase of a run."""

import math
from dataclasses import dataclass
from enum import Enum

import torch

from specalign.decoding.scheduler import prefill_chunk_size
from specalign.planning.generation import CPU_BATCH_SIZE, batch_size_that_fits, layer_activation_bytes, sequence_bytes
from specalign.planning.hardware import Hardware
from specalign.planning.planned_run import PlannedDrafter, PlannedRun
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.placement import stored_dtype
from specalign.target.sizes import count_weights, should_shard, weight_bytes
from specalign.target.source import ModelSource
from specalign.training.loop import uses_bf16

_FP32 = 4  # bytes
_BF16 = 2
_ADAM_MOMENTS = 2 * _FP32  # bytes for each trained weight

# The libraries. On a GPU, also CUDA's context and NCCL's buffers.
_PROCESS_BYTES = {"cpu": 0.8e9, "cuda": 1.5e9}
# The layers of a sharded target that a rank holds whole at one time.
_NUM_GATHERED_LAYERS = 2
# The fp32 copies of a loss chunk's logits: the target's, the drafter's and their gradient, and the last two again for
# the previous draft depth.
_LOSS_LOGIT_COPIES = 5
# The mean size of an activation under bf16 autocast, where the norms and the residual stream stay fp32.
_AUTOCAST_ACTIVATION_BYTES = 3
# The mean size of a drafter's weight once its linear layers are packed in bf16. An embedding stays fp32.
_PACKED_WEIGHT_BYTES = 3
# The share of a device's memory that drafters may be estimated to need, and still train together.
_MAX_SHARE_TOGETHER = 0.8


class Phase(Enum):
    LOADING = "loading"
    GENERATE = "generate"
    TRAIN = "train"
    EVALUATE = "evaluate"


@dataclass(frozen=True)
class PhaseMemory:
    """Gives one rank's peak memory during one phase, with the process and the target included."""

    phase: Phase
    peak_bytes: float
    drafter: str | None = None  # the name of the drafter that is being trained


def estimate_memory(run: PlannedRun, hardware: Hardware) -> list[PhaseMemory]:
    """Returns the peak of each phase, in the order in which they run. Each drafter's training is one phase."""
    target = _target_memory(run, hardware)
    base = _PROCESS_BYTES[hardware.device_type] + target.resident

    # On a CPU, training and evaluation also hold the target's head unpacked.
    head = _num_head_weights(run.target) * hardware.dtype.itemsize if hardware.is_cpu else 0

    phases = [
        PhaseMemory(Phase.LOADING, base + target.extra_while_loading),
        PhaseMemory(Phase.GENERATE, base + _generation_bytes(run, hardware, hardware.memory_bytes - base)),
    ]
    for drafter in run.drafters:
        training = head + _training_bytes(run, drafter, hardware)
        phases.append(PhaseMemory(Phase.TRAIN, base + training, drafter.name))

    evaluation = head + _evaluation_bytes(run, hardware)
    phases.append(PhaseMemory(Phase.EVALUATE, base + evaluation))
    return phases


def fit_in_memory_together(run: PlannedRun, hardware: Hardware) -> bool:
    """Returns whether all the drafters can train at once. It errs on the safe side, as their passes never overlap."""
    base = _PROCESS_BYTES[hardware.device_type] + _target_memory(run, hardware).resident
    trainings = sum(_training_bytes(run, drafter, hardware) for drafter in run.drafters)

    # A whole step's hidden states stay on the device until the last drafter has read them.
    train = run.config.train
    num_tokens = math.ceil(train.rows_per_step / hardware.num_ranks) * _example_length(run)
    layer_ids = {FINAL_LAYER_ID}.union(*(drafter.aux_layer_ids for drafter in run.drafters))
    shared = num_tokens * len(layer_ids) * run.target.text_config.hidden_size * hardware.dtype.itemsize
    return base + trainings + shared <= _MAX_SHARE_TOGETHER * hardware.memory_bytes


def is_sharded(run: PlannedRun, hardware: Hardware) -> bool:
    """Returns whether the target's layers will be split over the ranks."""
    if run.config.target.runs_in_vllm:
        return False
    is_wanted = run.config.target.shard
    if is_wanted is None:
        is_wanted = should_shard(run.target, hardware.dtype, hardware.memory_bytes)
    return is_wanted and hardware.num_ranks > 1 and not run.target.is_quantised


@dataclass(frozen=True)
class _TargetMemory:
    """Gives the bytes of the target's weights on one rank."""

    resident: float
    extra_while_loading: float = 0.0


def _target_memory(run: PlannedRun, hardware: Hardware) -> _TargetMemory:
    counts = count_weights(run.target)
    whole = weight_bytes(run.target, hardware.dtype, loaded_on=torch.device(hardware.device_type))

    if run.config.target.runs_in_vllm:
        return _TargetMemory(resident=(counts.embedding + counts.head) * hardware.dtype.itemsize)
    if is_sharded(run, hardware):
        all_layers = counts.layers * hardware.dtype.itemsize
        one_layer = all_layers / run.target.text_config.num_hidden_layers
        on_other_ranks = all_layers * (1 - 1 / hardware.num_ranks)
        gathered = _NUM_GATHERED_LAYERS * one_layer
        return _TargetMemory(resident=whole + (gathered - on_other_ranks))

    if not hardware.is_cpu:
        return _TargetMemory(resident=whole)

    # While a CPU loads the model, it holds the file, the model in fp32, and then its packed form.
    loading = whole + counts.total * stored_dtype(run.target).itemsize
    if not hardware.packs_bf16:
        return _TargetMemory(resident=whole, extra_while_loading=loading)

    # Packing halves the layers' weights, and adds a packed copy of the head.
    packed = whole + (_BF16 * _num_head_weights(run.target) - _BF16 * counts.layers)
    return _TargetMemory(resident=packed, extra_while_loading=loading - packed)


def _generation_bytes(run: PlannedRun, hardware: Hardware, free_bytes: float) -> float:
    """Counts the cache and the logits of the running batch, and one chunk of a prefill."""
    settings = run.config.generate
    if settings.server.url or run.config.target.runs_in_vllm:
        return 0.0

    length = run.corpus.max_prompt_length + run.corpus.answer_length
    # The hidden states that are written to disk stay on the device until their sequence ends.
    aux_layer_ids = {layer_id for drafter in run.drafters for layer_id in drafter.aux_layer_ids}
    num_stored_layers = len(aux_layer_ids | {FINAL_LAYER_ID}) if run.config.corpus.feature_cache_gb != 0 else 0

    batch_size = settings.batch_size
    if batch_size is None and hardware.is_cpu:
        batch_size = CPU_BATCH_SIZE
    elif batch_size is None:
        batch_size = batch_size_that_fits(run.target, hardware.dtype, free_bytes, length, num_stored_layers)
    batch_size = min(batch_size, run.corpus.num_examples)

    prefill = _prefill_bytes(run, hardware, batch_size)
    return batch_size * sequence_bytes(run.target, hardware.dtype, length, num_stored_layers) + prefill


def _prefill_bytes(run: PlannedRun, hardware: Hardware, batch_size: int) -> float:
    num_tokens = min(batch_size * run.corpus.max_prompt_length, prefill_chunk_size(hardware.device_type))
    return layer_activation_bytes(run.target, num_tokens, hardware.dtype)


def _training_bytes(run: PlannedRun, drafter: PlannedDrafter, hardware: Hardware) -> float:
    """Counts the drafter's weights and optimiser state, and one batch's hidden states and activations."""
    train = run.config.train
    sizes = drafter.sizes
    itemsize = hardware.dtype.itemsize
    is_bf16 = _trains_in_bf16(run, hardware)

    num_frozen = sizes.held - sizes.trained
    num_in_muon = run.num_muon_weights(drafter)
    trained_itemsize = _FP32 + _BF16 if is_bf16 else _FP32  # autocast keeps a bf16 copy
    weights = num_frozen * itemsize + sizes.trained * trained_itemsize
    optimiser = num_in_muon * _muon_bytes(hardware) + (sizes.trained - num_in_muon) * _adamw_bytes(run, hardware)

    batch_size = min(train.batch_size, math.ceil(train.rows_per_step / hardware.num_ranks))
    num_tokens = batch_size * _example_length(run)

    num_layers_read = len(drafter.aux_layer_ids) + 1  # the aux layers and the final one
    hidden_states = num_tokens * num_layers_read * run.target.text_config.hidden_size * itemsize

    activations_per_token = sizes.activations
    if train.gradient_checkpointing:
        activations_per_token -= sizes.recomputable
    activation_size = _AUTOCAST_ACTIVATION_BYTES if is_bf16 else _FP32
    logits = min(train.loss_chunk_size, num_tokens) * sizes.vocab_size * _FP32 * _LOSS_LOGIT_COPIES
    drafter_pass = num_tokens * activations_per_token * activation_size + logits

    # The target computes any uncached hidden states before the drafter runs, so the two passes never overlap.
    target_pass = (
        0 if run.config.target.runs_in_vllm else layer_activation_bytes(run.target, num_tokens, hardware.dtype)
    )
    return weights + optimiser + hidden_states + max(drafter_pass, target_pass)


def _example_length(run: PlannedRun) -> int:
    return min(run.config.train.max_length, run.corpus.max_prompt_length + run.corpus.answer_length)


def _trains_in_bf16(run: PlannedRun, hardware: Hardware) -> bool:
    if hardware.is_cpu:
        return uses_bf16(run.config.train, torch.device("cpu"), stored_dtype(run.target))
    # The GPU may not be this machine's, so it is assumed to support bf16.
    return run.config.train.precision != "fp32"


def _muon_bytes(hardware: Hardware) -> float:
    """Counts one weight's gradient and momentum. Only the momentum is sharded."""
    return _FP32 + _FP32 / hardware.num_ranks


def _adamw_bytes(run: PlannedRun, hardware: Hardware) -> float:
    """Counts one weight's gradient and optimiser state."""
    train = run.config.train
    gradient = _FP32
    if train.strategy == "single":
        return gradient + _ADAM_MOMENTS

    # ZeRO divides the gradient, a master copy and the moments among the ranks. Each rank also needs some buffers.
    is_offloaded = train.offload_optimizer and not hardware.is_cpu
    optimiser_state = 0 if is_offloaded else _FP32 + _ADAM_MOMENTS
    buffers = 2
    return buffers + (gradient + optimiser_state) / hardware.num_ranks


def _evaluation_bytes(run: PlannedRun, hardware: Hardware) -> float:
    """Counts the largest drafters that can be loaded together, and one sequence's KV cache and prefill."""
    if run.config.evaluates_in_vllm:
        return 0.0

    weight_counts = [count_weights(run.draft).total] if run.draft else []
    for drafter in run.drafters:
        weight_counts += [drafter.sizes.exported] * run.num_checkpoints(drafter)
    loaded = sorted(weight_counts)[-run.config.eval.max_loaded :]

    weight_size = _PACKED_WEIGHT_BYTES if hardware.packs_bf16 else hardware.dtype.itemsize
    weights = sum(loaded) * weight_size
    if hardware.is_cpu:
        # While a drafter loads, its 16-bit file and its fp32 form are in memory too.
        weights += (_BF16 + _FP32) * max(loaded, default=0)

    length = run.corpus.max_prompt_length + run.config.eval.max_new_tokens
    num_stored_layers = len({layer_id for drafter in run.drafters for layer_id in drafter.aux_layer_ids})
    cache = sequence_bytes(run.target, hardware.dtype, length, num_stored_layers)
    return weights + cache + _prefill_bytes(run, hardware, batch_size=1)


def _num_head_weights(target: ModelSource) -> int:
    counts = count_weights(target)
    return counts.head or counts.embedding  # a tied head is the embedding

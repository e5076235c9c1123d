"""What a run will need, worked out from configs and the lengths of the prompts. Answers are taken to reach the cap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specalign.config.schema import Config
from specalign.decoding.plain_batch import prefill_rows
from specalign.drafters.module import MemoryEstimate
from specalign.target.architecture import layer_sizes
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.loading import stored_dtype
from specalign.target.sizes import cache_numbers, count_weights, should_shard, weight_bytes
from specalign.target.source import ModelSource
from specalign.training.checkpoints import NUM_RESUMABLE
from specalign.training.loop import uses_bf16
from specalign.training.schedule import Schedule

_PROCESS_BYTES = {"cpu": 0.8e9, "cuda": 1.5e9}  # the libraries; on a GPU, CUDA's context and NCCL's buffers
_LOGIT_COPIES = 5  # of a chunk, in fp32: teacher, student and gradient, and the last two of the depth before
_CORPUS_BYTES_PER_TOKEN = 14  # Parquet, its mapped copy, and the journal


@dataclass(frozen=True)
class Hardware:
    kind: str
    num_ranks: int
    memory: float  # of one rank
    dtype: torch.dtype
    packs_bf16: bool


@dataclass(frozen=True)
class Volume:
    num_rows: int
    num_train_rows: int
    mean_prompt: float
    longest_prompt: int
    answer: int

    @property
    def num_tokens(self) -> float:
        return self.num_rows * (self.mean_prompt + self.answer)


@dataclass(frozen=True)
class Drafter:
    name: str
    method: str
    memory_estimate: MemoryEstimate
    aux_layer_ids: Sequence[int]


@dataclass(frozen=True)
class Disk:
    final: float
    peak: float


@dataclass(frozen=True)
class Estimate:
    """Sizes are bytes."""

    config: Config
    target: ModelSource
    volume: Volume
    drafters: Sequence[Drafter]
    draft: ModelSource | None = None  # evaluated untrained

    def schedule(self, drafter: Drafter) -> Schedule:
        return Schedule(self.config.train, self.config.method(drafter.method), self.volume.num_train_rows, 0)

    def num_checkpoints(self, drafter: Drafter) -> int:
        schedule, kept = self.schedule(drafter), self.config.train.keep_checkpoints
        return min(math.ceil(schedule.num_steps / schedule.save_every), kept + 1 if kept else 1 << 30)

    def corpus_disk(self) -> float:
        return self.volume.num_tokens * _CORPUS_BYTES_PER_TOKEN

    def all_hidden_states(self, dtype: torch.dtype) -> float:
        aux_layer_ids = {FINAL_LAYER_ID, *(layer_id for drafter in self.drafters for layer_id in drafter.aux_layer_ids)}
        share = (self.volume.num_rows + self.volume.num_train_rows) / 2 / self.volume.num_rows
        return (
            share * self.volume.num_tokens * len(aux_layer_ids) * self.target.text_config.hidden_size * dtype.itemsize
        )

    def checkpoint_disk(self, drafter: Drafter) -> Disk:
        count = self.num_checkpoints(drafter)
        weights, state = 4 * drafter.memory_estimate.saved, 12 * drafter.memory_estimate.trained
        # Those that can be resumed from are kept until the next is whole.
        num_resumable = min(NUM_RESUMABLE + 1, self.schedule(drafter).num_steps - 1)
        return Disk(count * weights + state * (count > 1), count * weights + num_resumable * (weights + state))

    def export_disk(self, drafter: Drafter) -> float:
        return (drafter.memory_estimate.exported + drafter.memory_estimate.other_layouts) * stored_dtype(
            self.target
        ).itemsize

    def drafters_disk(self, with_exports: bool) -> Disk:
        checkpoints = [self.checkpoint_disk(drafter) for drafter in self.drafters]
        trained = sum(disk.final for disk in checkpoints)
        exports = with_exports * sum(map(self.export_disk, self.drafters))
        return Disk(trained + exports, trained + max([exports, *(disk.peak - disk.final for disk in checkpoints)]))

    def is_sharded(self, hardware: Hardware) -> bool:
        wanted = self.config.target.shard
        wanted = should_shard(self.target, hardware.dtype, hardware.memory) if wanted is None else wanted
        return wanted and hardware.num_ranks > 1 and not self.target.is_quantised

    def memory(self, hardware: Hardware) -> dict[str, float]:
        """One rank's peak, by stage."""
        counts, size = count_weights(self.target), hardware.dtype.itemsize
        resident, loading = weight_bytes(self.target, hardware.dtype), 0.0
        if self.is_sharded(hardware):
            layer = counts.layers * size / self.target.text_config.num_hidden_layers
            resident += counts.layers * size * (1 / hardware.num_ranks - 1) + 2 * layer
        elif hardware.kind == "cpu":
            # The file, the model in fp32, and then its packed form.
            loading = resident + counts.total * stored_dtype(self.target).itemsize
            if hardware.packs_bf16:
                resident += 2 * (counts.head or counts.embedding) - 2 * counts.layers
                loading -= resident
        stages = {"loading": loading, "generate": self._generating(size)}
        # Training reads the head unpacked.
        head = (counts.head or counts.embedding) * size * (hardware.kind == "cpu")
        stages |= {drafter.name: head + self._training(drafter, hardware) for drafter in self.drafters}
        stages["evaluate"] = head + self._evaluating(hardware)
        return {stage: _PROCESS_BYTES[hardware.kind] + resident + extra for stage, extra in stages.items()}

    def _pass(self, num_tokens: int, size: int) -> float:
        """The states of one layer of the target."""
        sizes = layer_sizes(self.target.text_config, self.target.text_config.hidden_size)
        return num_tokens * (3 * sizes["intermediate_size"] + 6 * sizes["hidden_size"]) * size

    def _cache(self, length: int, size: int) -> float:
        return (1.25 * length + 64) * cache_numbers(self.target) * size

    def _generating(self, size: int) -> float:
        if self.config.generate.server.url:
            return 0.0
        num_rows, prompt = min(self.config.generate.batch_size, self.volume.num_rows), self.volume.longest_prompt
        logits = 3 * 4 * self.target.text_config.vocab_size
        prefill = prefill_rows(num_rows) * (self._cache(prompt, size) + self._pass(prompt, size))
        return num_rows * (self._cache(prompt + self.volume.answer, size) + logits) + prefill

    def _training(self, drafter: Drafter, hardware: Hardware) -> float:
        train, needs, size = self.config.train, drafter.memory_estimate, hardware.dtype.itemsize
        is_bf16 = train.precision != "fp32"
        if hardware.kind == "cpu":
            is_bf16 = uses_bf16(train, torch.device("cpu"), stored_dtype(self.target))
        # For each trained weight: itself, its 16-bit copy, its gradient, and AdamW's moments.
        per_weight: float = 4 + 2 * is_bf16 + 4 + 8
        if train.strategy != "single":
            offloads = train.offload_optimizer and hardware.kind == "cuda"
            per_weight = 4 + 2 * is_bf16 + 2 + (4 + (0 if offloads else 12)) / hardware.num_ranks
        num_rows = min(train.batch_size, math.ceil(train.rows_per_step / hardware.num_ranks))
        num_tokens = num_rows * min(train.max_length, self.volume.longest_prompt + self.volume.answer)
        kept = needs.activations - needs.recomputable * train.gradient_checkpointing
        # Under autocast the norms and the residual stream stay fp32.
        backward = num_tokens * kept * (3 if is_bf16 else 4)
        backward += min(train.loss_chunk_size, num_tokens) * needs.vocab_size * 4 * _LOGIT_COPIES
        hidden_states = num_tokens * (len(drafter.aux_layer_ids) + 1) * self.target.text_config.hidden_size * size
        weights = needs.trained * per_weight + (needs.held - needs.trained) * size
        return weights + hidden_states + max(backward, self._pass(num_tokens, size))

    def _evaluating(self, hardware: Hardware) -> float:
        loaded = [count_weights(self.draft).total] if self.draft else []
        for drafter in self.drafters:
            loaded += [drafter.memory_estimate.exported] * self.num_checkpoints(drafter)
        loaded, size = sorted(loaded)[-self.config.eval.max_loaded :], hardware.dtype.itemsize
        # Packing saves a part, but an embedding stays as it is.
        weights = sum(loaded) * (3 if hardware.packs_bf16 else size)
        if hardware.kind == "cpu":
            weights += 6 * max(loaded, default=0)  # while one loads: its 16-bit file, and its fp32 form
        prompt = self.volume.longest_prompt
        return weights + self._cache(prompt + self.config.eval.max_new_tokens, size) + self._pass(prompt, size)

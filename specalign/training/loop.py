"""Implements the training loop, which is the same for every method and every `train.strategy`."""

import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from specalign.data.batches import Batch, layer_ids_to_read, make_batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import Rows, arrange
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.common.vocabulary_sampling import inclusion_probabilities, sample_vocabulary
from specalign.drafters.formats.manifest import Validation
from specalign.drafters.method import Method
from specalign.drafters.module import DrafterModule
from specalign.kernels.loss import Loss
from specalign.kernels.path import KernelPath
from specalign.target.head import TargetHead
from specalign.target.placement import stored_dtype
from specalign.training.compilation import compile_step
from specalign.training.muon import MuonOptimiser, has_muon_state
from specalign.training.optimiser import Optimiser
from specalign.training.optimiser_choice import ADAMW, MUON, choose_optimiser
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings
from specalign.training.validation import BatchResult, join_calibration_data, summarise
from specalign.utils.digests import derive_seed
from specalign.utils.errors import UserError

log = logging.getLogger(__name__)

_STEPS_PER_ALLOWED_SKIP = 10  # a long training may skip one step in this many, even beyond `train.max_skipped_steps`


class HiddenStatesLost(UserError):
    """Every rank has stopped between two steps, so the trainer can still be saved."""


class TrainingDiverged(UserError):
    """Too many steps were skipped. Every rank raises it after the same step."""


@dataclass
class TrainingProgress:
    """Counts the steps so far. With the seed, this fixes the learning rate, the next examples and every random number.

    A checkpoint's manifest stores these fields under the same names.
    """

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


def uses_bf16(settings: TrainSettings, device: torch.device, stored: torch.dtype) -> bool:
    """Returns whether the forward pass is autocast to bf16. `stored` is the dtype of the target's weights on disk."""
    if settings.precision != "auto":
        return settings.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A CPU without bf16 instructions emulates them, about a hundred times slower than fp32.
    return torch.cpu._is_avx512_bf16_supported() and stored.itemsize == 2


@dataclass
class Trainer:
    """Trains and validates one drafter. Every rank has a trainer, and must make the same calls on it."""

    method: Method
    module: DrafterModule
    target: TargetHead
    source: HiddenStateSource
    settings: TrainSettings
    ranking: Tensor  # the target's token ids, the most frequent in the corpus first
    process_group: ProcessGroup = SINGLE_PROCESS
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    is_warm_start: bool = False

    def __post_init__(self) -> None:
        self.uses_bf16 = uses_bf16(self.settings, self.target.device, stored_dtype(self.target.source))
        self.parameters = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        self.optimiser_choice = choose_optimiser(self.settings, self.method, self.is_warm_start)

        loss = Loss.parse(self.module.settings.loss)
        self._base_context = LossContext(self.target, self.source, loss, self.settings.loss_chunk_size)

        # With `train.loss_vocab_size`, each step computes the loss over a sample of the vocabulary.
        sample_size = self.settings.loss_vocab_size
        self._token_sampling_probabilities = None
        if sample_size and sample_size < len(self.ranking):
            self._token_sampling_probabilities = inclusion_probabilities(self.ranking, sample_size)

        if self.settings.packing:
            self.source.require_packing()
            self.module.require_packing()
        if self.settings.gradient_checkpointing:
            for submodule in self.module.recomputable():
                submodule.forward = functools.partial(checkpoint, submodule.forward, use_reentrant=False)
        self.step_path = compile_step(self.module, self.settings.compile, self.target.device)

    @functools.cached_property
    def optimiser(self) -> Optimiser:
        """Creates the optimiser on first use, so that `restore` can load the weights before ZeRO shards them."""
        if self.optimiser_choice.name != MUON:
            return self._make_adamw(self.parameters)

        matrices = {name: matrix for name, matrix in self.module.hidden_matrices().items() if name in self.parameters}
        adamw = self._make_adamw({name: weight for name, weight in self.parameters.items() if name not in matrices})
        dtype = torch.bfloat16 if self.uses_bf16 else torch.float32
        return MuonOptimiser(matrices, adamw, self.settings, self.process_group, dtype)

    def _make_adamw(self, parameters: dict[str, nn.Parameter]) -> Optimiser:
        if self.settings.strategy == "single":
            return Optimiser(parameters, self.settings)

        from specalign.training.zero import ZeroOptimiser

        return ZeroOptimiser(parameters, self.settings, self.process_group, self._num_micro_batches)

    @property
    def _num_micro_batches(self) -> int:
        """Returns the number of forward and backward passes that each rank makes in one optimiser step."""
        return math.ceil(self.settings.accumulation_steps / self.process_group.size)

    # Training.

    def steps(self, rows: Sequence[Example], schedule: Schedule) -> Iterator[tuple[int, dict[str, float]]]:
        """Runs the remaining steps. After each update, it yields the step's number and the metrics to log.

        The first step's hidden states are prefetched by this call, and each later step's during the step before.
        """
        first_examples = self._prefetch_step(rows, schedule, self.progress.step + 1)
        return self._run_steps(rows, schedule, first_examples)

    def _run_steps(
        self, rows: Sequence[Example], schedule: Schedule, next_examples: list[Example]
    ) -> Iterator[tuple[int, dict[str, float]]]:
        self.optimiser.follow(schedule)
        for step in range(self.progress.step + 1, schedule.num_steps + 1):
            start_time = time.perf_counter()
            examples = next_examples
            next_examples = self._prefetch_step(rows, schedule, step + 1)
            self._wait_for_hidden_states(examples)

            learning_rate = schedule.learning_rate(step)
            seed = derive_seed(schedule.seed, step)
            torch.manual_seed(seed ^ self.process_group.rank)

            context = self._step_context(examples, seed, fraction_done=step / schedule.num_steps)
            metrics = self._accumulate(examples, context)
            grad_norm = self.optimiser.step(learning_rate, loss_is_finite=math.isfinite(metrics["loss"]))
            self._record_step(step, is_skipped=math.isnan(grad_norm))
            self._check_skipped_steps(limit=min(self.settings.max_skipped_steps, schedule.num_steps))

            metrics["tokens_per_second"] = _count_labels(examples) / (time.perf_counter() - start_time)
            metrics["learning_rate"] = learning_rate
            metrics["skipped_steps"] = self.progress.skipped_steps
            metrics["grad_norm"] = grad_norm
            yield step, metrics

    def _prefetch_step(self, rows: Sequence[Example], schedule: Schedule, step: int) -> list[Example]:
        """Returns the examples of a step for all ranks, shortest first, and prefetches this rank's batches."""
        if step > schedule.num_steps:
            return []
        examples = _sort_by_length([rows[index] for index in schedule.rows(step)])
        for micro_batch in self._micro_batches(examples):
            self.source.prefetch(self._arrange(micro_batch or examples[:1]), self._layer_ids)
        return examples

    def _wait_for_hidden_states(self, examples: list[Example]) -> None:
        """Raises `HiddenStatesLost` on every rank if any rank's source has failed, before the step changes anything."""
        failure = None
        try:
            for micro_batch in self._micro_batches(examples):
                self.source.wait(self._arrange(micro_batch or examples[:1]), self._layer_ids)
        except UserError as error:
            failure = str(error)

        if failures := list(filter(None, self.process_group.gather(failure))):
            raise HiddenStatesLost(failures[0])

    def _step_context(self, examples: Sequence[Example], seed: int, fraction_done: float) -> LossContext:
        vocabulary_sample = None
        if self._token_sampling_probabilities is not None:
            vocabulary_sample = sample_vocabulary(self._token_sampling_probabilities, examples, seed)
        return replace(self._base_context, seed=seed, progress=fraction_done, sample=vocabulary_sample)

    def _accumulate(self, examples: list[Example], context: LossContext) -> dict[str, float]:
        """Accumulates the gradients of one step, and returns its metrics as means over the labels of all ranks.

        Every rank is given all the examples of the step, and runs its share of them.
        """
        self.module.train()
        num_labels = _count_labels(examples)

        rank_sums: dict[str, Any] = defaultdict(int)
        for micro_batch in self._micro_batches(examples):
            # ZeRO needs every rank in every pass, so a rank with no examples repeats one, with a weight of 0.
            weight = 1 if micro_batch else 0
            with self.source.independent_passes():
                batch = self._make_batch(micro_batch or examples[:1])
            compute_loss = functools.partial(self._outcome, batch, context)
            output = self.optimiser.accumulate(compute_loss, scale=weight / num_labels)

            num_correct = (output.ranks[0] == 0).sum()
            batch_sums = {"loss": output.loss, "accuracy": num_correct} | output.terms
            for name, value in batch_sums.items():
                rank_sums[name] += value.detach() * weight

        sums_by_rank = self.process_group.gather({name: float(value) for name, value in rank_sums.items()})
        return {name: sum(sums[name] for sums in sums_by_rank) / num_labels for name in rank_sums}

    def _micro_batches(self, examples: list[Example]) -> Iterator[list[Example]]:
        """Yields this rank's examples for each pass of a step. The later lists may be short or empty."""
        examples_per_pass = self.settings.batch_size * self.process_group.size
        for pass_index in range(self._num_micro_batches):
            start = pass_index * examples_per_pass
            of_all_ranks = examples[start : start + examples_per_pass]
            yield of_all_ranks[self.process_group.rank :: self.process_group.size]

    def _record_step(self, step: int, is_skipped: bool) -> None:
        self.progress.step = step
        if is_skipped:
            self.progress.skipped_steps += 1
            self.progress.skipped_in_a_row += 1
            log.warning("Step %d is skipped: its loss or gradient is not finite.", step)
        else:
            self.progress.skipped_in_a_row = 0

    def _check_skipped_steps(self, limit: int) -> None:
        """Raises `TrainingDiverged` if `limit` steps in a row were skipped, or too many in all."""
        progress = self.progress
        total_limit = max(limit, progress.step // _STEPS_PER_ALLOWED_SKIP)
        if progress.skipped_in_a_row >= limit or progress.skipped_steps > total_limit:
            raise TrainingDiverged(
                f"{self.method.name}: {progress.skipped_steps} of {progress.step} steps, the last "
                f"{progress.skipped_in_a_row} steps in a row, had a loss or gradient that was not finite. Lower "
                "train.learning_rate, or use target.dtype=float32 if the target's own states overflow."
            )

    # Validation.

    @torch.no_grad()
    def validate(self, rows: Sequence[Example], chain_length: int, calibrate: bool = True) -> Validation:
        """Measures the loss, and the acceptance of a greedy chain that is replayed over the stored answers.

        With `calibrate`, it also calibrates a module whose loss returns calibration data.
        """
        self.module.eval()
        rank_results = self._validate_share(_sort_by_length(rows), chain_length)
        results = [result for share in self.process_group.gather(rank_results) for result in share]

        calibration_data = join_calibration_data(results)
        if calibrate and calibration_data is not None:
            self.module.calibrate(calibration_data)
        return summarise(results, chain_length)

    def _validate_share(self, examples: list[Example], chain_length: int) -> list[BatchResult]:
        """Runs this rank's share of the validation batches."""
        batch_size = self.settings.batch_size
        batch_starts = range(0, len(examples), batch_size)
        own_starts = batch_starts[self.process_group.rank :: self.process_group.size]
        batches = [examples[start : start + batch_size] for start in own_starts]
        context = replace(self._base_context, min_depth=chain_length)

        results = []
        with self.source.independent_passes():
            for index, batch_examples in enumerate(batches):
                if index + 1 < len(batches):
                    self.source.prefetch(self._arrange(batches[index + 1]), self._layer_ids)
                batch = self._make_batch(batch_examples)
                results.append(BatchResult.of(self._outcome(batch, context), batch))
        return results

    # Resuming.

    def state(self) -> dict[str, Tensor]:
        """Returns the weights and moments that `restore` needs, on the CPU.

        Call it on every rank, inside `optimiser.gathered_weights()`. Only rank 0 receives the tensors.
        """
        state = self.optimiser.moments()
        if self.process_group.is_main:
            for name, tensor in self._module_tensors().items():
                state[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], progress: TrainingProgress) -> None:
        """Loads what `state` returned. Call it before anything uses `optimiser`, since ZeRO then shards the weights."""
        self.progress = progress
        resumed_with = MUON if has_muon_state(state) else ADAMW
        if resumed_with != self.optimiser_choice.name:
            self.optimiser_choice = KernelPath(resumed_with, "as when this training began")

        for name, tensor in self._module_tensors().items():
            tensor.copy_(state[name])

        # Creating ZeRO's optimiser runs a backward pass.
        with torch.enable_grad():
            self.optimiser.restore(state, num_updates=progress.step - progress.skipped_steps)

    def _module_tensors(self) -> dict[str, Tensor | nn.Parameter]:
        """Returns the trained weights and the buffers, by their names in the resume state."""
        named_tensors = [*self.parameters.items(), *self.module.named_buffers()]
        return {f"weight/{name}": tensor for name, tensor in named_tensors}

    # One batch.

    @property
    def _pack_to(self) -> int | None:
        return self.settings.max_length if self.settings.packing else None

    @property
    def _layer_ids(self) -> list[int]:
        return layer_ids_to_read(self.module.aux_layer_ids)

    def _arrange(self, examples: Sequence[Example]) -> Rows:
        return arrange(examples, self._pack_to)

    def _make_batch(self, examples: Sequence[Example]) -> Batch:
        return make_batch(examples, self.module.aux_layer_ids, self.source, self._pack_to)

    def _outcome(self, batch: Batch, context: LossContext) -> LossOutput:
        """Runs the method's loss on a batch, in the training precision."""
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.uses_bf16):
            return self.method.loss(self.module, batch, context)


def _count_labels(examples: Sequence[Example]) -> int:
    return sum(sum(example.loss_mask) for example in examples)


def _sort_by_length(examples: Sequence[Example]) -> list[Example]:
    """Puts examples of similar length together, so that their batches need little padding."""
    return sorted(examples, key=lambda example: len(example.input_ids))

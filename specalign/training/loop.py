"""The training loop, the same for every method and strategy."""

import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from specalign.data.batches import Batch, make_batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.drafters.common.scoring import LossContext, sample_vocabulary, sampling_chances
from specalign.drafters.formats.manifest import Validation
from specalign.drafters.method import Method
from specalign.drafters.module import DrafterModule, LossOutput
from specalign.evaluation.metrics import Acceptance, replay_chain
from specalign.kernels.loss import Loss
from specalign.target.head import TargetHead
from specalign.target.loading import stored_dtype
from specalign.training.optimiser import Optimiser
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings
from specalign.utils.errors import UserError
from specalign.utils.files import derive_seed

log = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    """With the seed, this fixes the learning rate, the next rows and every random number."""

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class _Validated(NamedTuple):
    """One batch's `LossOutput`, as it travels between ranks."""

    loss: float
    ranks: NDArray
    counts: list[int]  # the labels of each row
    calibration_data: NDArray | None


def uses_bf16(settings: TrainSettings, device: torch.device, stored: torch.dtype) -> bool:
    if settings.precision != "auto":
        return settings.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A CPU without bf16 instructions emulates them, about a hundred times slower than fp32.
    return torch.cpu._is_avx512_bf16_supported() and stored.itemsize == 2


@dataclass
class Trainer:
    method: Method
    module: DrafterModule
    target: TargetHead
    source: HiddenStateSource
    settings: TrainSettings
    ranking: Tensor  # `Setup.ranking`
    process_group: ProcessGroup = SINGLE_PROCESS
    progress: TrainingProgress = field(default_factory=TrainingProgress)

    def __post_init__(self) -> None:
        self.uses_bf16 = uses_bf16(self.settings, self.target.device, stored_dtype(self.target.source))
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self._context = LossContext(
            self.target, self.source, Loss.parse(self.module.settings.loss), self.settings.loss_chunk_size
        )
        size = self.settings.loss_vocab_size
        self._chances = sampling_chances(self.ranking, size) if size and size < len(self.ranking) else None
        if self.settings.packing:
            self.source.require_packing()
            self.module.require_packing()
        for part in self.module.recomputable() if self.settings.gradient_checkpointing else ():
            part.forward = functools.partial(checkpoint, part.forward, use_reentrant=False)

    @functools.cached_property
    def optimiser(self) -> Optimiser:
        if self.settings.strategy == "single":
            return Optimiser(self.parameters, self.settings)
        from specalign.training.zero import ZeroOptimiser

        return ZeroOptimiser(self.parameters, self.settings, self.process_group, self._num_passes)

    def steps(self, rows: Sequence[Example], schedule: Schedule) -> Iterator[tuple[int, dict[str, float]]]:
        """Trains, yielding each step's number and metrics once the weights have moved."""
        progress = self.progress
        for step in range(progress.step + 1, schedule.num_steps + 1):
            started, rate = time.perf_counter(), schedule.learning_rate(step)
            seed = derive_seed(schedule.seed, step)
            torch.manual_seed(seed ^ self.process_group.rank)
            chosen = [rows[index] for index in schedule.rows(step)]
            sample = None if self._chances is None else sample_vocabulary(self._chances, chosen, seed)
            context = replace(self._context, seed=seed, progress=step / schedule.num_steps, sample=sample)
            metrics = self._accumulate(chosen, context)
            norm = self.optimiser.step(rate, math.isfinite(metrics["loss"]))
            progress.step = step
            self._count(math.isnan(norm), min(self.settings.max_skipped_steps, schedule.num_steps))
            metrics["tokens_per_second"] = metrics.pop("tokens") / (time.perf_counter() - started)
            yield step, metrics | {"learning_rate": rate, "skipped_steps": progress.skipped_steps, "grad_norm": norm}

    def _count(self, is_skipped: bool, limit: int) -> None:
        progress = self.progress
        progress.skipped_steps += is_skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if is_skipped else 0
        if is_skipped:
            log.warning("Step %d is skipped: its loss or gradient is not finite.", progress.step)
        if progress.skipped_in_a_row >= limit or progress.skipped_steps > max(limit, progress.step // 10):
            raise UserError(
                f"{progress.skipped_steps} of {progress.step} steps, the last {progress.skipped_in_a_row} steps in a "
                "row, had a loss or gradient that was not finite. Lower train.learning_rate, or use "
                "target.dtype=float32 if the target's own states overflow."
            )

    @property
    def _num_passes(self) -> int:
        return math.ceil(self.settings.accumulation_steps / self.process_group.size)

    def _accumulate(self, rows: Sequence[Example], context: LossContext) -> dict[str, float]:
        """Every rank gets all the rows of the step, and takes its share."""
        self.module.train()
        ordered, process_group = _by_length(rows), self.process_group
        num_labels, per_pass = sum(sum(row.loss_mask) for row in rows), self.settings.batch_size * process_group.size
        sums: dict[str, Any] = Counter()
        for start in range(0, self._num_passes * per_pass, per_pass):
            own = ordered[start : start + per_pass][process_group.rank :: process_group.size]
            # ZeRO's ranks must all run every pass, so one with no rows repeats a row and gives it no weight.
            with self.source.independent_passes():
                batch = self._batch(own or ordered[:1])
            outcome = self.optimiser.accumulate(
                functools.partial(self._outcome, batch, context), bool(own) / num_labels
            )
            measured = {"loss": outcome.loss, "accuracy": (outcome.ranks[0] == 0).sum()} | outcome.terms
            for name, value in measured.items():
                sums[name] += value.detach() * bool(own)
        totals = process_group.gather({name: float(value) for name, value in sums.items()})
        return {name: sum(total[name] for total in totals) / num_labels for name in sums} | {"tokens": num_labels}

    @torch.no_grad()
    def validate(self, rows: Sequence[Example], chain_length: int) -> Validation:
        """The loss, and the acceptance of a greedy chain replayed over the stored answers."""
        self.module.eval()
        ordered, size, process_group = _by_length(rows), self.settings.batch_size, self.process_group
        own = []
        with self.source.independent_passes():
            for start in range(0, len(ordered), size)[process_group.rank :: process_group.size]:
                batch = self._batch(ordered[start : start + size])
                outcome = self._outcome(batch, replace(self._context, min_depth=chain_length))
                calibration_data = None if outcome.calibration_data is None else outcome.calibration_data.cpu().numpy()
                own.append(
                    _Validated(
                        float(outcome.loss), outcome.ranks.cpu().numpy(), batch.labels_per_example, calibration_data
                    )
                )
        results = [result for share in process_group.gather(own) for result in share]
        answers = [row for result in results for row in torch.from_numpy(result.ranks).split(result.counts, dim=1)]
        if results[0].calibration_data is not None:
            self.module.calibrate(torch.cat([torch.from_numpy(result.calibration_data) for result in results], dim=-1))
        rounds = [round_ for ranks in answers for round_ in replay_chain((ranks[:chain_length] == 0).tolist())]
        acceptance = Acceptance.of(rounds)
        loss = sum(result.loss for result in results) / sum(ranks.shape[1] for ranks in answers)
        return Validation(
            accepted_length=acceptance.accepted_length,
            loss=loss if loss < torch.inf else None,
            acceptance_by_position=acceptance.by_position,
        )

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs beside `progress`. Call it on every rank, with whole weights; rank 0 gets it."""
        moments = self.optimiser.moments()
        own = self._own_tensors().items() if self.process_group.is_main else ()
        return moments | {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in own}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor], progress: TrainingProgress) -> None:
        """Before the first step, since ZeRO then splits the weights."""
        self.progress = progress
        for name, tensor in self._own_tensors().items():
            tensor.copy_(state[name])
        with torch.enable_grad():
            self.optimiser.restore(state, progress.step - progress.skipped_steps)

    def _own_tensors(self) -> dict[str, Tensor | nn.Parameter]:
        return {f"weight/{name}": t for name, t in (*self.parameters.items(), *self.module.named_buffers())}

    def _batch(self, rows: Sequence[Example]) -> Batch:
        pack_to = self.settings.max_length if self.settings.packing else None
        return make_batch(rows, self.module.aux_layer_ids, self.source, pack_to)

    def _outcome(self, batch: Batch, context: LossContext) -> LossOutput:
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.uses_bf16):
            return self.method.loss(self.module, batch, context)


def _by_length(rows: Sequence[Example]) -> list[Example]:
    return sorted(rows, key=lambda row: len(row.input_ids))

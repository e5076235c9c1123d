"""The training loop, the same for every method."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from specalign.data.batches import Batch, make_batch
from specalign.data.features import FeatureCache
from specalign.data.rows import Row
from specalign.drafters.base import DrafterModule, LossContext, Outcome
from specalign.drafters.registry import Method
from specalign.errors import UserError, require
from specalign.evaluation.metrics import Acceptance, replay_chain
from specalign.target.loading import stored_dtype
from specalign.target.model import LanguageModel
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings

log = logging.getLogger(__name__)


def usable_rows(rows: Sequence[Row], max_length: int, split: str) -> list[Row]:
    """The rows cut to `max_length`, less those left with no answer."""
    kept = [cut for row in rows if any((cut := row.truncated(max_length)).loss_mask)]
    require(kept, f"No {split} row has an answer token within {max_length} tokens. Raise train.max_length.")
    if len(kept) < len(rows):
        log.warning("%d %s row(s) are dropped: the prompt fills %d tokens.", len(rows) - len(kept), split, max_length)
    return kept


@dataclass
class Trainer:
    method: Method
    module: DrafterModule
    target: LanguageModel
    features: FeatureCache
    settings: TrainSettings
    num_skipped: int = 0

    @property
    def uses_bf16(self) -> bool:
        if self.settings.precision != "auto":
            return self.settings.precision == "bf16"
        if self.target.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        # A CPU without bf16 instructions emulates them, about a hundred times slower than fp32.
        return torch.cpu._is_avx512_bf16_supported() and stored_dtype(self.target.source).itemsize == 2

    def steps(self, rows: Sequence[Row], schedule: Schedule) -> Iterator[tuple[int, dict[str, float]]]:
        """Trains, yielding each step's number and metrics once the weights have moved."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.settings.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        streak = 0
        for step in range(1, schedule.num_steps + 1):
            started = time.perf_counter()
            for group in optimiser.param_groups:
                group["lr"] = schedule.learning_rate(step)
            metrics = self._accumulate([rows[index] for index in schedule.rows(step)])
            norm = torch.nn.utils.clip_grad_norm_(parameters, self.settings.max_grad_norm)
            if torch.isfinite(norm + metrics["loss"]):
                optimiser.step()
                streak = 0
            else:
                self.num_skipped, streak = self.num_skipped + 1, streak + 1
                log.warning("Step %d is skipped: its loss or gradient is not finite.", step)
                if streak >= min(self.settings.max_skipped_steps, schedule.num_steps):
                    raise UserError(
                        f"{streak} steps in a row had a loss or gradient that was not finite. Lower "
                        "train.learning_rate, or use target.dtype=float32 if the target's own states overflow."
                    )
            optimiser.zero_grad()
            metrics["tokens_per_second"] = metrics.pop("tokens") / (time.perf_counter() - started)
            progress = {"learning_rate": schedule.learning_rate(step), "skipped_steps": self.num_skipped}
            yield step, metrics | progress | {"grad_norm": float(norm)}

    def _accumulate(self, rows: Sequence[Row]) -> dict[str, float]:
        self.module.train()
        num_labels = sum(sum(row.loss_mask) for row in rows)
        sums: dict[str, Any] = Counter()
        for batch in self._batches(rows):
            outcome = self._outcome(batch, min_depth=1)
            (outcome.loss / num_labels).backward()
            for name, value in ({"loss": outcome.loss} | outcome.terms).items():
                sums[name] += value.detach()
            sums["accuracy"] += (outcome.ranks[0] == 0).sum()
        return {name: float(value) / num_labels for name, value in sums.items()} | {"tokens": num_labels}

    @torch.no_grad()
    def validate(self, rows: Sequence[Row], chain_length: int) -> dict[str, Any]:
        """The loss, and the acceptance of a greedy chain replayed over the stored answers."""
        self.module.eval()
        loss, answers = 0.0, []
        for batch in self._batches(rows):
            outcome = self._outcome(batch, chain_length)
            loss += float(outcome.loss)
            answers += outcome.ranks.cpu().split(batch.label_rows.bincount().tolist(), dim=1)
        # An answer's first token is never drafted.
        self.module.calibrate(torch.cat([ranks[:, 1:] for ranks in answers], dim=1))
        rounds = [round_ for ranks in answers for round_ in replay_chain((ranks[:chain_length] == 0).tolist())]
        acceptance, loss = Acceptance.of(rounds), loss / sum(ranks.shape[1] for ranks in answers)
        return {
            "loss": loss if loss < torch.inf else None,
            "accepted_length": acceptance.accepted_length,
            "acceptance_by_position": acceptance.by_position,
        }

    def _batches(self, rows: Sequence[Row]) -> Iterator[Batch]:
        ordered, size = sorted(rows, key=lambda row: len(row.input_ids)), self.settings.batch_size
        for start in range(0, len(ordered), size):
            yield make_batch(ordered[start : start + size], self.module.taps, self.target, self.features)

    def _outcome(self, batch: Batch, min_depth: int) -> Outcome:
        context = LossContext(self.target, self.settings.loss_chunk_size, min_depth)
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.uses_bf16):
            return self.method.objective(self.module, batch, context)


def fit(
    trainer: Trainer,
    rows: Sequence[Row],
    validation_rows: Sequence[Row],
    schedule: Schedule,
    chain_length: int,
    track: Callable[[dict[str, Any], int], None],
    save: Callable[[int, dict[str, Any]], None],
) -> None:
    """Trains to the end of the schedule, validating before each checkpoint."""
    with tqdm(total=schedule.num_steps, desc=trainer.method.name, unit="step", smoothing=0, mininterval=1) as progress:
        for step, metrics in trainer.steps(rows, schedule):
            progress.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            progress.update()
            track({"train": metrics}, step)
            if schedule.saves_at(step):
                validation = trainer.validate(validation_rows, chain_length)
                track({"validation": validation}, step)
                save(step, validation)
                log.info(
                    "Step %d: validation loss %.3f, accepted length %.2f (replayed chain).",
                    step,
                    torch.nan if validation["loss"] is None else validation["loss"],
                    validation["accepted_length"],
                )

"""stage=<method>: trains one drafter."""

import logging
import shutil
from dataclasses import asdict
from typing import Any

import torch

from specalign.data.batches import make_batch
from specalign.data.corpus import FEATURES, Corpus
from specalign.data.features import FeatureCache
from specalign.data.splits import TRAIN, VALIDATION
from specalign.drafters.base import Setup
from specalign.drafters.registry import get_method
from specalign.errors import require
from specalign.evaluation.machine import describe_software
from specalign.stages.generate import Generate
from specalign.stages.run import Run
from specalign.target.model import FINAL
from specalign.training.checkpoints import find_checkpoints, save_checkpoint
from specalign.training.loop import Trainer, fit, usable_rows
from specalign.training.schedule import Schedule
from specalign.training.tracking import flatten

log = logging.getLogger(__name__)

_NUM_SAMPLE_ROWS = 16


class Train:
    """Making one checks the method against the models and against earlier checkpoints; `execute` does the work."""

    def __init__(self, run: Run, generate: Generate, method: str, name: str) -> None:
        self.run, self.method, self.name = run, get_method(method), name
        self.settings = run.config.method(method)
        self.draft = run.draft if self.settings.needs_draft_model else None
        self.taps = self.method.prepare(self.settings, run.source, self.draft)
        if generate.is_needed:
            for split in (TRAIN, VALIDATION):
                shortest = min(len(p.token_ids) for p in generate.prompts if generate.splits[p.row_id] == split)
                require(
                    shortest < run.config.train.max_length,
                    f"The shortest {split} prompt has {shortest} tokens, which leaves no room for an answer in "
                    f"train.max_length={run.config.train.max_length}. Raise it.",
                )
        self.is_needed, self.outdated = True, []
        if earlier := find_checkpoints(run.checkpoints_folder).get(name):
            last = earlier[-1]
            recipe = self._recipe(None if generate.is_needed else run.corpus)
            same = run.can_reuse(f"The drafter in {last.folder.parent}", last.manifest["recipe"], recipe, "name")
            self.is_needed = not same or last.step < last.manifest["num_steps"]
            self.outdated = [] if same else earlier
            if same and self.is_needed:
                log.info("%s stopped at step %d, and will be trained again from the start.", name, last.step)

    def _recipe(self, corpus: Corpus | None) -> dict[str, Any]:
        """Whatever would change the checkpoints."""
        config = self.run.config
        recipe = flatten({"train": asdict(config.train), self.method.name: asdict(self.settings)})
        del recipe["train.loss_chunk_size"], recipe["train.max_skipped_steps"]
        return recipe | {
            "stage": self.method.name,
            "seed": config.seed,
            "the corpus": corpus and corpus.id,
            "the target (target.model's weights or config)": self.run.source.fingerprint,
            "the draft (draft.model's weights or config)": self.draft and self.draft.fingerprint,
        }

    def execute(self) -> None:
        run, config, folder = self.run, self.run.config, self.run.checkpoints_folder
        if not self.is_needed:
            log.info("%s: reusing the checkpoints in %s.", self.name, folder / self.name)
            return
        corpus = Corpus(run.corpus_folder)
        rows, held_out = (
            usable_rows(corpus.rows(split), config.train.max_length, split) for split in (TRAIN, VALIDATION)
        )
        target, features = run.target, FeatureCache(corpus.folder / FEATURES)
        torch.manual_seed(config.seed)
        sample = rows[:: max(1, len(rows) // _NUM_SAMPLE_ROWS)][:_NUM_SAMPLE_ROWS]
        setup = Setup(target, self.draft, rows, lambda taps: make_batch(sample, taps, target, features))
        module = self.method.build(self.settings, setup)
        rows, held_out = (
            usable_rows(rows, module.max_length, TRAIN),
            usable_rows(held_out, module.max_length, VALIDATION),
        )
        trainer = Trainer(self.method, module, target, features, config.train)
        schedule = Schedule(config.train, self.settings, len(rows), config.seed)
        log.info(
            "%s: %d steps over %d rows (%d answer tokens), %s trained weights; strategy %s, %s. The target's hidden "
            "states are cached for %d rows, and recomputed for the rest.",
            self.name,
            schedule.num_steps,
            len(rows),
            sum(sum(row.loss_mask) for row in rows),
            f"{sum(p.numel() for p in module.parameters() if p.requires_grad):,}",
            config.train.strategy,
            "bf16 with fp32 master weights" if trainer.uses_bf16 else "fp32",
            sum(features.has(row.row_id, [FINAL, *self.taps]) for row in rows),
        )
        manifest = {
            "name": self.name,
            "num_steps": schedule.num_steps,
            "target": run.source.identity(),
            "draft": self.draft and self.draft.identity(),
            "corpus": corpus.id,
            "longest_row": max(len(row.input_ids) for row in rows),
            "recipe": self._recipe(corpus),
            "software": describe_software(),
        }

        def save(step: int, validation: dict[str, Any]) -> None:
            progress = {"step": step, "validation": validation, "skipped_steps": trainer.num_skipped}
            saved = save_checkpoint(folder, self.method, module, manifest | progress)
            # The old checkpoints go only once there is a new one.
            while self.outdated:
                if (old := self.outdated.pop().folder) != saved:
                    shutil.rmtree(old)

        with run.tracker(self.name) as tracker:
            fit(trainer, rows, held_out, schedule, config.eval.chain_length, tracker.log, save)

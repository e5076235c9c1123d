"""stage=<method>: trains one drafter, from where an earlier command stopped."""

import logging
from contextlib import closing
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file

from specalign.data import recipe as inputs
from specalign.data.batches import make_batch
from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.hidden_state_source import ModelHiddenStates, StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.recipe import changed_inputs
from specalign.data.splits import TRAIN, VALIDATION
from specalign.data.table import ExampleTable
from specalign.drafters.common.vocabulary import rank_tokens
from specalign.drafters.formats.manifest import (
    RESUME,
    CheckpointManifest,
    Origin,
)
from specalign.drafters.module import BuildContext
from specalign.drafters.registry import get_method
from specalign.kernels.divergence import choose_divergence
from specalign.stages.generate import Generate
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.training.checkpoints import STATE, CheckpointWriter, read_checkpoints, resume_point
from specalign.training.fitting import fit
from specalign.training.loop import Trainer, TrainingProgress
from specalign.training.schedule import Schedule
from specalign.training.zero import import_deepspeed
from specalign.utils.errors import require
from specalign.utils.machine import describe_software
from specalign.utils.nested import flatten
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NUM_SAMPLE_ROWS, _NUM_SAMPLE_LABELS = 16, 128
# These change the speed, the memory or what is kept, but not the weights, so a run may resume with others.
_INCIDENTAL = (
    "strategy",
    "batch_size",
    "accumulation_steps",
    "loss_chunk_size",
    "save_minutes",
    "keep_checkpoints",
    "max_skipped_steps",
    "offload_optimizer",
    "gradient_checkpointing",
    "packing",
    "warm_start",  # its content counts, and not its path
)


class Train:
    """Making one checks the method against the models and against earlier checkpoints; `execute` does the work."""

    def __init__(self, run: Run, generate: Generate, method: str, name: str) -> None:
        self.run, self.method, self.name = run, get_method(method), name
        self.settings = run.config.method(method)
        self.draft = run.draft if self.settings.needs_draft_model else None
        self.start = run.start_of(method)
        self.aux_layer_ids = self.method.prepare(self.settings, run.source, self.draft)
        if generate.is_needed:
            for split in (TRAIN, VALIDATION):
                shortest = min(len(p.token_ids) for p in generate.prompts if generate.splits[p.row_id] == split)
                require(
                    shortest < run.config.train.max_length,
                    f"The shortest {split} prompt has {shortest} tokens, which leaves no room for an answer in "
                    f"train.max_length={run.config.train.max_length}. Raise it.",
                )
        folder, recipe = run.checkpoints_folder / name, self._recipe(None if generate.is_needed else run.corpus)
        earlier = run.process_group.on_main(lambda: read_checkpoints(folder))
        self.outdated = [stored for stored in earlier if changed_inputs(stored.manifest.recipe, recipe)]
        if self.outdated:
            run.can_reuse(f"The drafter in {folder}", self.outdated[-1].manifest.recipe, recipe, "name")
        self.current = [stored for stored in earlier if stored not in self.outdated]
        self.is_needed = not self.current or self.current[-1].step < self.current[-1].manifest.num_steps
        require(
            not self.is_needed or run.process_group.size == 1 or run.config.train.strategy != "single",
            f"This command runs on {run.process_group.size} ranks, and train.strategy=single trains on one. Set "
            "train.strategy=zero2 or zero3.",
        )
        if self.is_needed and run.config.train.strategy != "single":
            import_deepspeed(run.placement.device)

    def _recipe(self, corpus: Corpus | None) -> dict[str, Any]:
        """Whatever would change the checkpoints."""
        config = self.run.config
        train = {key: value for key, value in asdict(config.train).items() if key not in _INCIDENTAL}
        return flatten({"train": train, self.method.name: asdict(self.settings)}) | {
            inputs.ROWS_PER_STEP: config.train.rows_per_step,
            "stage": self.method.name,
            "seed": config.seed,
            inputs.CORPUS: corpus and corpus.id,
            inputs.TARGET: self.run.source.fingerprint,
            inputs.DRAFT: self.draft and self.draft.fingerprint,
            inputs.WARM_START: self.start and self.start.fingerprint,
        }

    def execute(self) -> None:
        run, config, folder = self.run, self.run.config, self.run.checkpoints_folder
        if not self.is_needed:
            log.info("%s: reusing the checkpoints in %s.", self.name, folder / self.name)
            kept = config.train.keep_checkpoints
            run.process_group.on_main(
                CheckpointWriter(folder, self.current[-1].manifest, kept, self.current, self.outdated).prune
            )
            return
        corpus = Corpus(run.corpus_folder)
        # Rank 0 goes first, in case the rows have yet to be mapped.
        run.process_group.on_main(lambda: len(corpus.examples(TRAIN)))
        rows, held_out = (corpus.examples(split).usable(config.train.max_length) for split in (TRAIN, VALIDATION))
        store = HiddenStateStore(corpus.folder / HIDDEN_STATES_FOLDER)
        trainer = self._trainer(rows, store)
        if trainer.module.max_length < config.train.max_length:
            rows, held_out = rows.usable(trainer.module.max_length), held_out.usable(trainer.module.max_length)
        schedule = Schedule(config.train, self.settings, len(rows), config.seed)
        num_weights = sum(parameter.numel() for parameter in trainer.parameters.values())
        self._resume(trainer)
        manifest = CheckpointManifest(
            name=self.name,
            method=self.method.name,
            step=0,
            num_steps=schedule.num_steps,
            target=run.source.identity(),
            draft=self.draft.identity() if self.draft else None,
            start=Origin(config.train.warm_start) if self.start and config.train.warm_start else None,
            corpus=corpus.id,
            longest_row=rows.longest(),
            recipe=self._recipe(corpus),
            strategy=trainer.optimiser.description,
            software=describe_software(),
        )
        # Later checkpoints that cannot be resumed from stay until training has passed them again.
        before = [stored for stored in self.current if stored.step <= trainer.progress.step]
        ahead = self.current[len(before) :]
        writer = CheckpointWriter(folder, manifest, config.train.keep_checkpoints, before, self.outdated, ahead)
        self._announce(trainer, schedule, rows, num_weights, store)
        with closing(trainer.optimiser), run.tracker(self.name, manifest.recipe) as tracker:
            fit(trainer, rows, held_out, schedule, config.eval.chain_length, tracker, writer)

    def _trainer(self, rows: ExampleTable, store: HiddenStateStore) -> Trainer:
        run, target = self.run, self.run.target.head
        source = StoredHiddenStates(store, fallback=ModelHiddenStates(run.target))
        # Found now, while the ranks of a sharded target still run the same passes.
        _ = target.logit_transform
        torch.manual_seed(run.config.seed)
        sample = list(rows[:: max(1, len(rows) // _NUM_SAMPLE_ROWS)][:_NUM_SAMPLE_ROWS])
        sample = [row.truncated(len(row.prompt_ids) + _NUM_SAMPLE_LABELS) for row in sample]
        make_sample = partial(make_batch, sample, source=source)
        ranking = rank_tokens(rows.answer_tokens(), target.vocab_size)
        setup = BuildContext(target, self.draft, ranking, make_sample, self.start.folder if self.start else None)
        module = self.method.build(self.settings, setup)
        return Trainer(self.method, module, target, source, run.config.train, ranking, run.process_group)

    def _resume(self, trainer: Trainer) -> None:
        if start := self.run.process_group.on_main(lambda: resume_point(self.current)):
            log.info("%s: resuming from step %d.", self.name, start.step)
            progress = TrainingProgress(
                **{field.name: getattr(start.manifest, field.name) for field in fields(TrainingProgress)}
            )
            trainer.restore(load_file(start.folder / RESUME / STATE), progress)
        elif self.current:
            log.warning("No checkpoint of %s can be resumed from, so it is trained again from the start.", self.name)

    def _announce(
        self, trainer: Trainer, schedule: Schedule, rows: ExampleTable, num_weights: int, store: HiddenStateStore
    ) -> None:
        log.info(
            "%s: %d steps, or %.3g epoch(s) of %d rows (%d answer tokens); %s trained weights; strategy %s, %s; loss "
            "kernel: %s. The target's hidden states are cached for %d rows, and recomputed for the rest.",
            self.name,
            schedule.num_steps,
            schedule.num_epochs,
            len(rows),
            rows.num_labels().sum(),
            f"{num_weights:,}",
            trainer.optimiser.description,
            "bf16 with fp32 master weights" if trainer.uses_bf16 else "fp32",
            choose_divergence(trainer.target.device)[1],
            sum(store.has(row_id, [FINAL_LAYER_ID, *self.aux_layer_ids]) for row_id in rows.row_ids()),
        )
        if (idle := self.run.process_group.size - trainer.settings.rows_per_step) > 0:
            log.warning("%d rank(s) have no row in a step. Raise train.accumulation_steps, which ranks divide.", idle)

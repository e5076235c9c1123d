"""stage=<method>: trains one drafter, starting where an earlier command stopped."""

import logging
from contextlib import closing

from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.splits import TRAIN, VALIDATION
from specalign.data.table import ExampleTable
from specalign.drafters.formats.manifest import CheckpointManifest, WarmStart
from specalign.drafters.registry import get_method
from specalign.generation.builder import CorpusBuilder
from specalign.kernels.divergence import choose_divergence
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.training.checkpoints import CheckpointWriter, resume_point
from specalign.training.fitting import fit
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule
from specalign.training.zero import import_deepspeed
from specalign.utils.errors import require
from specalign.utils.machine import describe_software
from specalign.workspace.recipes import training_recipe
from specalign.workspace.reuse import find_existing_checkpoints
from specalign.workspace.run import Run
from specalign.workspace.trainer_setup import build_trainer, restore_trainer

log = logging.getLogger(__name__)


class TrainStage:
    """Trains one drafter.

    The constructor checks the method against the models and the existing checkpoints, and `execute` does the work.
    `new_corpus` is the corpus that this command will generate first, or None if it reuses the one on disk.
    """

    def __init__(self, run: Run, name: str, method: str, new_corpus: CorpusBuilder | None) -> None:
        self._run = run
        self.name = name
        self.method = get_method(method)
        self._settings = run.config.method(method)
        self._draft = run.draft if self._settings.needs_draft_model else None
        self._folder = run.checkpoints_folder / name

        self.aux_layer_ids = self.method.prepare(self._settings, run.source, self._draft)
        if new_corpus:
            _require_room_for_answers(new_corpus, run.config.train.max_length)

        recipe = training_recipe(run, method, corpus=None if new_corpus else run.corpus)
        self.existing = find_existing_checkpoints(run, self._folder, recipe)
        self.is_needed = not self.existing.is_finished
        if self.is_needed:
            _check_strategy(run)

    def execute(self) -> None:
        """Trains the drafter unless it is finished. The caller holds the drafter's lock."""
        if self.is_needed:
            self._train()
            return

        log.info("%s: reusing the checkpoints in %s.", self.name, self._folder)
        # An earlier command may have been killed before it pruned, or may have had another train.keep_checkpoints.
        last = self.existing.current[-1]
        writer = self._checkpoint_writer(last.manifest, last.step)
        self._run.process_group.on_main(writer.prune)

    def _train(self) -> None:
        run = self._run
        config = run.config
        corpus = Corpus(run.corpus_folder)
        store = HiddenStateStore(corpus.folder / HIDDEN_STATES_FOLDER)

        # Rank 0 reads first, because the first reader writes the corpus's memory-mapped file.
        run.process_group.on_main(lambda: len(corpus.examples(TRAIN)))
        train_examples = corpus.examples(TRAIN).usable(config.train.max_length)
        validation_examples = corpus.examples(VALIDATION).usable(config.train.max_length)

        trainer = build_trainer(run, self.method, train_examples, store)
        if trainer.module.max_length < config.train.max_length:
            train_examples = train_examples.usable(trainer.module.max_length)
            validation_examples = validation_examples.usable(trainer.module.max_length)
        schedule = Schedule(config.train, self._settings, len(train_examples), config.seed)

        # Counted before the optimiser exists, since ZeRO-3 leaves each rank only a shard of the weights.
        num_weights = sum(parameter.numel() for parameter in trainer.parameters.values())
        self._resume(trainer)

        manifest = self._manifest(corpus, train_examples, schedule, trainer)
        writer = self._checkpoint_writer(manifest, trainer.progress.step)
        self._log_start(trainer, schedule, train_examples, num_weights, store)
        with closing(trainer.optimiser), run.tracker(self.name, manifest.recipe) as tracker:
            fit(trainer, train_examples, validation_examples, schedule, config.eval.chain_length, tracker, writer)

    def _resume(self, trainer: Trainer) -> None:
        checkpoint = self._run.process_group.on_main(lambda: resume_point(self.existing.current))
        if checkpoint:
            log.info("%s: resuming from step %d.", self.name, checkpoint.step)
            restore_trainer(trainer, checkpoint)
        elif self.existing.current:
            log.warning("No checkpoint of %s can be resumed from, so it is trained again from the start.", self.name)

    def _manifest(
        self, corpus: Corpus, examples: ExampleTable, schedule: Schedule, trainer: Trainer
    ) -> CheckpointManifest:
        """Returns what the manifests of all of this drafter's checkpoints have in common."""
        run = self._run
        warm_start = run.config.train.warm_start if run.start_of(self.method.name) else None
        return CheckpointManifest(
            name=self.name,
            method=self.method.name,
            step=0,
            num_steps=schedule.num_steps,
            target=run.source.identity(),
            draft=self._draft.identity() if self._draft else None,
            start=WarmStart(warm_start) if warm_start else None,
            corpus=corpus.id,
            longest_row=examples.longest(),
            recipe=training_recipe(run, self.method.name, corpus),
            strategy=trainer.optimiser.description,
            software=describe_software(),
        )

    def _checkpoint_writer(self, manifest: CheckpointManifest, step: int) -> CheckpointWriter:
        """Returns the writer for training that stands at `step`.

        Checkpoints beyond that step could not be resumed from. They stay until training has passed them again.
        """
        return CheckpointWriter(
            folder=self._run.checkpoints_folder,
            manifest=manifest,
            num_kept=self._run.config.train.keep_checkpoints,
            current=[checkpoint for checkpoint in self.existing.current if checkpoint.step <= step],
            superseded=self.existing.outdated,
            ahead=[checkpoint for checkpoint in self.existing.current if checkpoint.step > step],
        )

    def _log_start(
        self, trainer: Trainer, schedule: Schedule, examples: ExampleTable, num_weights: int, store: HiddenStateStore
    ) -> None:
        layer_ids = [FINAL_LAYER_ID, *self.aux_layer_ids]
        num_cached = sum(store.has(row_id, layer_ids) for row_id in examples.row_ids())
        _, loss_kernel = choose_divergence(trainer.target.device)
        log.info(
            "%s: %d steps, or %.3g epoch(s) of %d rows (%d answer tokens); %s trained weights; strategy %s, %s; loss "
            "kernel: %s. The target's hidden states are cached for %d rows, and recomputed for the rest.",
            self.name,
            schedule.num_steps,
            schedule.num_epochs,
            len(examples),
            examples.num_labels().sum(),
            f"{num_weights:,}",
            trainer.optimiser.description,
            "bf16 with fp32 master weights" if trainer.uses_bf16 else "fp32",
            loss_kernel,
            num_cached,
        )

        num_idle_ranks = self._run.process_group.size - trainer.settings.rows_per_step
        if num_idle_ranks > 0:
            log.warning(
                "%d rank(s) have no row in a step. Raise train.accumulation_steps, which ranks divide.", num_idle_ranks
            )


def _require_room_for_answers(new_corpus: CorpusBuilder, max_length: int) -> None:
    """Refuses a `train.max_length` that would leave a split empty, before hours are spent on generating."""
    for split in (TRAIN, VALIDATION):
        shortest = min(len(prompt.token_ids) for prompt in new_corpus.prompts_in(split))
        require(
            shortest < max_length,
            f"The shortest {split} prompt has {shortest} tokens, which leaves no room for an answer in "
            f"train.max_length={max_length}. Raise it.",
        )


def _check_strategy(run: Run) -> None:
    if run.config.train.strategy != "single":
        import_deepspeed(run.placement.device)  # raises if DeepSpeed cannot be used here
        return
    require(
        run.process_group.size == 1,
        f"This command runs on {run.process_group.size} ranks, and train.strategy=single trains on one. Set "
        "train.strategy=zero2 or zero3.",
    )

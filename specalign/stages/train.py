"""stage=<method>: trains drafters, each from where an earlier command stopped."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from specalign.data.corpus import Corpus
from specalign.data.hidden_state_source import HiddenStateSource, SharedHiddenStates
from specalign.data.splits import TRAIN, VALIDATION
from specalign.data.table import ExampleTable
from specalign.drafters.formats.manifest import CheckpointManifest, WarmStart
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.generation.builder import CorpusBuilder
from specalign.kernels.divergence import choose_divergence
from specalign.planning.disk import drafters_disk_use
from specalign.planning.hardware import local_hardware
from specalign.planning.memory import fit_in_memory_together
from specalign.planning.planned_run import CorpusSize
from specalign.stages.generate import GenerateStage
from specalign.training.checkpoints import CheckpointWriter, resume_point
from specalign.training.fitting import Training, fit
from specalign.training.loop import Trainer
from specalign.training.optimiser_choice import with_optimiser
from specalign.training.schedule import Schedule
from specalign.training.zero import import_deepspeed
from specalign.utils.errors import UserError, require
from specalign.utils.machine import describe_software
from specalign.utils.memory import release_memory, reuse_freed_memory
from specalign.utils.paths import free_bytes
from specalign.workspace.continuation import archive, find_predecessor
from specalign.workspace.planning import planned_run
from specalign.workspace.recipes import training_recipe
from specalign.workspace.reuse import find_existing_checkpoints
from specalign.workspace.run import Run
from specalign.workspace.trainer_setup import build_trainer, restore_trainer
from specalign.workspace.training_inputs import TrainingInputs

log = logging.getLogger(__name__)


def train(run: Run, stages: Sequence["TrainStage"]) -> None:
    """Trains the drafters that are not finished. The caller holds their locks."""
    for stage in stages:
        if not stage.is_needed:
            stage.reuse()
    unfinished = [stage for stage in stages if stage.is_needed]
    if not unfinished:
        return
    if run.placement.device.type == "cpu":
        reuse_freed_memory()

    aux_layer_ids = [layer_id for stage in unfinished for layer_id in stage.aux_layer_ids]
    with closing(TrainingInputs(run, aux_layer_ids)) as inputs:
        if run.process_group.on_main(lambda: _should_train_together(run, unfinished, inputs)):
            with run.stopwatch.timing("+".join(stage.name for stage in unfinished)):
                _fit_together(unfinished, inputs, SharedHiddenStates(inputs.hidden_states, inputs.layer_ids))
            return
        for stage in unfinished:
            with run.stopwatch.timing(stage.name):
                _fit_together([stage], inputs, inputs.hidden_states)


def _fit_together(stages: Sequence["TrainStage"], inputs: TrainingInputs, hidden_states: HiddenStateSource) -> None:
    release_memory()
    with ExitStack() as all_resources:
        fit([stage.start(inputs, hidden_states, all_resources.enter_context(ExitStack())) for stage in stages])


def _should_train_together(run: Run, stages: Sequence["TrainStage"], inputs: TrainingInputs) -> bool:
    """Applies `train.together`. By default, drafters train together if that saves passes of the target and fits."""
    is_together = run.config.train.together
    if len(stages) == 1 or (is_together is None and inputs.is_all_stored):
        return False

    names = ", ".join(stage.name for stage in stages)
    reason = "train.together is false"
    if is_together is None:
        num_examples = len(inputs.examples)
        size = CorpusSize(num_examples=num_examples, num_train_examples=num_examples, max_prompt_length=inputs.longest)
        planned = planned_run(run, size, {stage.name: stage.method.name for stage in stages})
        fits_on_disk = drafters_disk_use(planned, with_exports=False, together=True).peak <= free_bytes(run.folder)
        hardware = local_hardware(run.config, run.source, run.process_group)
        is_together = fits_on_disk and fit_in_memory_together(planned, hardware)
        reason = (
            f"they may not fit {'in memory' if fits_on_disk else 'on the disk'} together (train.together=true tries)"
        )

    if is_together:
        log.info("%s train together, so one pass of the target feeds them all.", names)
    else:
        log.info("%s train one after another, each with its own passes of the target: %s.", names, reason)
    return is_together


class TrainStage:
    """Prepares the training of one drafter.

    The constructor checks the method against the models and the existing checkpoints, and `train` does the work.
    `generation` is the stage that provides the corpus, and has not run yet.
    """

    def __init__(self, run: Run, name: str, method: str, generation: GenerateStage) -> None:
        self._run = run
        self.name = name
        self.method = get_method(method)
        self._settings = run.config.method(method)
        self._draft = run.draft if self._settings.needs_draft_model else None
        self._folder = run.checkpoints_folder / name

        self.aux_layer_ids = self.method.prepare(self._settings, run.source, self._draft)
        if generation.builder and not generation.kept:
            _require_room_for_answers(generation.builder, run.config.train.max_length)

        self._recipe = training_recipe(run, method, corpus=None if generation.is_needed else run.corpus)
        self.existing = find_existing_checkpoints(run, self._folder, self._recipe, generation.earlier_corpus_ids)
        self.is_needed = not self.existing.is_finished
        if self.is_needed:
            _check_strategy(run)

    def reuse(self) -> None:
        """Keeps the checkpoints of a finished drafter."""
        log.info("%s: reusing the checkpoints in %s.", self.name, self._folder)
        # An earlier command may have been killed before it pruned, or may have had another train.keep_checkpoints.
        last = self.existing.current[-1]
        writer = self._checkpoint_writer(last.manifest, last.step)
        self._run.process_group.on_main(writer.prune)

    def start(self, inputs: TrainingInputs, hidden_states: HiddenStateSource, resources: ExitStack) -> Training:
        """Builds or restores the trainer. `resources` closes its optimiser and its tracker."""
        run = self._run
        config = run.config
        examples = inputs.examples
        validation_examples = inputs.validation_examples

        resumed = run.process_group.on_main(lambda: resume_point(self.existing.current))
        predecessor = run.process_group.on_main(self._find_predecessor)
        warm_start = predecessor or run.start_of(self.method.name)
        trainer = build_trainer(run, self.method, examples, inputs.head, hidden_states, resumed, warm_start)
        if trainer.module.max_length < config.train.max_length:
            limit = (
                f"the context of the draft {run.draft.name}"
                if self._settings.needs_draft_model and run.draft
                else "the drafter's context"
            )
            examples = examples.usable(trainer.module.max_length, limit)
            validation_examples = validation_examples.usable(trainer.module.max_length, limit)
        schedule = Schedule(config.train, self._settings, len(examples), config.seed)

        # Counted before the optimiser exists, since ZeRO-3 leaves each rank only a shard of the weights.
        num_weights = sum(parameter.numel() for parameter in trainer.parameters.values())
        self._resume(trainer, resumed)
        resources.enter_context(closing(trainer.optimiser))

        manifest = self._manifest(inputs.corpus, examples, schedule, trainer, predecessor)
        if resumed:
            # An earlier release's recipe has fewer keys, and the wandb run is found again by its digest.
            manifest = replace(manifest, recipe=resumed.manifest.recipe)
        self._log_start(trainer, schedule, examples, num_weights, inputs.num_stored(examples, self.aux_layer_ids))
        return Training(
            trainer=trainer,
            examples=examples,
            validation_examples=validation_examples,
            schedule=schedule,
            chain_length=config.eval.chain_length,
            tracker=resources.enter_context(run.tracker(self.name, manifest.recipe)),
            writer=self._checkpoint_writer(manifest, trainer.progress.step),
            resources=resources,
            measures_start=(self.method.starts_trained or warm_start is not None) and not self.existing.current,
            earlier_curve=resumed.manifest.curve if resumed else (),
        )

    def _find_predecessor(self) -> StoredDrafter | None:
        """Returns the drafter of this name from before the corpus changed, if training continues from one."""
        run = self._run
        if self.existing.to_archive:
            archive(run.folder, self.existing.to_archive)
        manifest = Corpus(run.corpus_folder).manifest
        predecessor = find_predecessor(
            run.folder, self.name, self._recipe, [*manifest.replaced, *manifest.own_ids[:-1]]
        )

        if self.existing.current:
            first = self.existing.current[0]
            if not first.manifest.start:
                return None
            # The archive may have been deleted since, and step 0 has the same weights.
            return predecessor or (first if first.step == 0 and not run.start_of(self.method.name) else None)
        if predecessor is None:
            return None

        try:
            self.method.warm_start_settings(self._settings, predecessor.folder, run.source, self._draft)
        except UserError as reason:
            log.warning("%s starts afresh, since its earlier checkpoints do not fit this target: %s", self.name, reason)
            return None
        log.info("%s continues from %s, which is measured as step 0.", self.name, predecessor.folder)
        return predecessor

    def _resume(self, trainer: Trainer, checkpoint: StoredDrafter | None) -> None:
        if checkpoint:
            log.info("%s: resuming from step %d.", self.name, checkpoint.step)
            restore_trainer(trainer, checkpoint)
        elif self.existing.current:
            log.warning("No checkpoint of %s can be resumed from, so it is trained again from the start.", self.name)

    def _manifest(
        self,
        corpus: Corpus,
        examples: ExampleTable,
        schedule: Schedule,
        trainer: Trainer,
        predecessor: StoredDrafter | None,
    ) -> CheckpointManifest:
        """Returns what the manifests of all of this drafter's checkpoints have in common."""
        run = self._run
        warm_start = run.config.train.warm_start if run.start_of(self.method.name) else None
        if predecessor:
            warm_start = str(predecessor.folder)
        return CheckpointManifest(
            name=self.name,
            method=self.method.name,
            step=0,
            num_steps=schedule.num_steps,
            target=run.source.identity(),
            draft=self._draft.identity() if self._draft else None,
            start=WarmStart(warm_start) if warm_start else None,
            corpus=corpus.id,
            model_written=corpus.manifest.model_written,
            data_tokens=int(examples.num_labels().sum()),
            num_epochs=schedule.num_epochs,
            longest_row=examples.longest(),
            recipe=with_optimiser(training_recipe(run, self.method.name, corpus), trainer.optimiser_choice.name),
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
        self, trainer: Trainer, schedule: Schedule, examples: ExampleTable, num_weights: int, num_cached: int
    ) -> None:
        attention = trainer.module.describe_attention(torch.bfloat16 if trainer.uses_bf16 else torch.float32)
        _, loss_kernel = choose_divergence(trainer.target.device)
        log.info(
            "%s: %d steps, or %.3g epoch(s) of %d rows (%d answer tokens); %s trained weights; optimiser: %s; "
            "strategy %s, %s; loss kernel: %s;%s step: %s. "
            "The target's hidden states are cached for %d rows, and recomputed for the rest%s.",
            self.name,
            schedule.num_steps,
            schedule.num_epochs,
            len(examples),
            examples.num_labels().sum(),
            f"{num_weights:,}",
            trainer.optimiser_choice,
            trainer.optimiser.description,
            "bf16 with fp32 master weights" if trainer.uses_bf16 else "fp32",
            loss_kernel,
            f" attention: {attention};" if attention else "",
            trainer.step_path,
            num_cached,
            " by vLLM" if self._run.config.target.runs_in_vllm else "",
        )

        num_idle_ranks = self._run.process_group.size - trainer.settings.rows_per_step
        if num_idle_ranks > 0:
            log.warning(
                "%d rank(s) have no row in a step. Raise train.accumulation_steps, which ranks divide.", num_idle_ranks
            )


def _require_room_for_answers(new_corpus: CorpusBuilder, max_length: int) -> None:
    """Refuses a `train.max_length` that would leave a split empty, before hours are spent on generating."""
    for split in (TRAIN, VALIDATION):
        shortest = new_corpus.prompts_in(split).prompt_lengths().min()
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

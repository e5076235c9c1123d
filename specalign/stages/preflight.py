"""Works out what a command has left to do, checks all of it, and takes the locks, before any long work starts."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from specalign.config.stage_table import NeedsCorpus
from specalign.data.splits import TRAIN
from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.engines.registry import ENGINES
from specalign.export.hub import require_pushable
from specalign.export.merged_target import check_merged_target
from specalign.planning.disk import corpus_bytes, drafters_disk_use
from specalign.planning.planned_run import CorpusSize
from specalign.stages.export import require_one_if_needed
from specalign.stages.generate import GenerateStage
from specalign.stages.train import TrainStage
from specalign.target.layer_kinds import require_rewindable
from specalign.utils.errors import UserError, require
from specalign.workspace.drafter_selection import has_trained_drafter
from specalign.workspace.evaluation.prompts import unseen_prompts
from specalign.workspace.locking import CorpusLock, RunSnapshot, writing_drafter
from specalign.workspace.planning import output_folders, planned_run
from specalign.workspace.run import Run
from specalign.workspace.serving import will_run_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingWork:
    """Holds the stages that come before evaluation and export, checked against the run folder as it stood."""

    snapshot: RunSnapshot
    generation: GenerateStage | None  # None if the command uses no corpus
    trainings: list[TrainStage]

    @property
    def writes_corpus(self) -> bool:
        return self.generation is not None and self.generation.is_needed


@dataclass(frozen=True)
class LockedWork:
    """Holds pending work that no other command can interfere with."""

    pending: PendingWork
    corpus_lock: CorpusLock
    reserved_bytes: float  # the disk that the work may yet need, which the hidden-state cache must leave free


def check_export_settings(run: Run, methods_by_name: dict[str, str]) -> None:
    """Checks the settings of `export` against the drafters that this command has to train first."""
    config = run.config
    require(
        not methods_by_name or config.export.step is None,
        f"export.step names a checkpoint, and {run.folder} has none.",
    )
    require_one_if_needed(run, methods_by_name)
    if config.stage_spec.makes_exports:
        check_merged_target(run, methods_by_name)

    if repository := config.export.push_to:
        run.process_group.on_main(lambda: require_pushable(repository, config.export.private, config.overwrite))


def check_and_lock(run: Run, methods_by_name: dict[str, str], locks: ExitStack) -> LockedWork:
    """Checks the work and takes its locks, which rank 0 holds until `locks` closes.

    The checks come first, so that a mistake leaves no lock file behind. If another command changes the run folder
    between the checks and the locks, the checks are repeated.
    """
    on_main = run.process_group.on_main
    corpus_lock = CorpusLock(run.corpus_folder)
    locks.callback(corpus_lock.release)

    work = _find_pending_work(run, methods_by_name)
    reserved_bytes = on_main(lambda: _require_disk(run, work))
    on_main(lambda: _lock_drafters(run, methods_by_name, locks))

    while True:
        is_locked = on_main(partial(_lock_corpus, run, work, corpus_lock))
        if is_locked and _take_snapshot(run, methods_by_name) == work.snapshot:
            return LockedWork(work, corpus_lock, reserved_bytes)
        corpus_lock.release()
        work = _find_pending_work(run, methods_by_name)


def _find_pending_work(run: Run, methods_by_name: dict[str, str]) -> PendingWork:
    """Constructs the stages, which runs their checks. It writes nothing but a derived draft model."""
    snapshot = _take_snapshot(run, methods_by_name)
    _ = run.placement  # choosing it checks the device settings

    # A corpus that exists is checked and locked even if the stage could do without it.
    generation = None
    if _needs_corpus(run) or methods_by_name or run.corpus:
        generation = GenerateStage(run, will_train=bool(methods_by_name))
    if run.config.stage_spec.makes_report:
        _check_evaluation(run, generation)

    trainings = [TrainStage(run, name, method, generation) for name, method in methods_by_name.items() if generation]
    work = PendingWork(snapshot, generation, trainings)
    if run.config.target.runs_in_vllm:
        _check_vllm(run, work)
    return work


def _check_vllm(run: Run, work: PendingWork) -> None:
    will_train = any(training.is_needed for training in work.trainings)
    will_evaluate = run.config.stage_spec.makes_report and run.config.evaluates_in_vllm
    will_answer = work.writes_corpus and not run.config.generate.server.url
    needs_states = will_train or will_evaluate or (will_answer and run.config.corpus.feature_cache_gb > 0)
    if needs_states or will_answer:
        run.vllm.check(will_train, needs_states)

    methods = [training.method.name for training in work.trainings]
    if will_evaluate and methods and not run.config.name:
        require(
            any(will_run_in(run, method, "vllm") for method in methods),
            f"stage={run.config.stage} measures the drafters in vLLM, which runs none of: {', '.join(methods)}. Give "
            "the method as the stage, and then stage=export.",
        )

    model_type = run.source.text_config.model_type
    require(
        not needs_states or model_type not in ENGINES["vllm"].aux_states.lacking,
        f"vLLM gives no hidden states of a {model_type} model. Use target.engine=vllm for stage=generate only, with "
        "corpus.feature_cache_gb=0, and then target.engine=transformers.",
    )


def _take_snapshot(run: Run, methods_by_name: dict[str, str]) -> RunSnapshot:
    drafter_folders = [run.checkpoints_folder / name for name in methods_by_name]
    return run.process_group.on_main(lambda: RunSnapshot.take(run.corpus_folder, drafter_folders))


def _needs_corpus(run: Run) -> bool:
    """Returns whether the stage needs a corpus even if it trains nothing."""
    need = run.config.stage_spec.needs_corpus
    if need is NeedsCorpus.UNLESS_EVAL_PATH:
        return not run.config.eval.path or has_trained_drafter(run)
    return need is NeedsCorpus.ALWAYS


def _check_evaluation(run: Run, generation: GenerateStage | None) -> None:
    """Finds the mistakes that would otherwise stop evaluation only after training."""
    settings = run.config.eval
    if run.eval_prompts:
        seen_keys = generation.seen_among(run.eval_keys) if generation else set()
        log.info("%s has %d prompts to evaluate on.", settings.path, len(unseen_prompts(run, seen_keys)))

    if settings.context_lengths:
        longest = max(settings.context_lengths)
        require(
            longest + settings.max_new_tokens <= run.context_length,
            f"eval.context_lengths has {longest}, which with eval.max_new_tokens exceeds the target's context of "
            f"{run.context_length}.",
        )

    if run.draft:
        require_rewindable(run.draft.name, run.draft.config)
        # This raises if the draft model's tokenizer does not match the target's.
        VocabularyAlignment.between(run.source, run.draft, run.source.text_config.vocab_size)


def _require_disk(run: Run, work: PendingWork) -> float:
    """Checks that the work fits on disk, and returns the bytes that it may yet write.

    The cached hidden states are not counted, because that cache shrinks to fit.
    """
    unfinished = [training for training in work.trainings if training.is_needed]
    if work.generation and work.generation.is_needed:
        corpus_size = work.generation.new_rows()
    elif unfinished and run.corpus:
        num_examples = run.corpus.manifest.splits[TRAIN].rows
        corpus_size = CorpusSize(num_examples=num_examples, num_train_examples=num_examples)
    else:
        return 0.0

    planned = planned_run(run, corpus_size, {training.name: training.method.name for training in unfinished})
    already_written = sum(training.existing.current_bytes() for training in unfinished)
    for_corpus = corpus_bytes(planned)
    for_drafters = drafters_disk_use(planned, with_exports=run.config.stage_spec.makes_exports).peak - already_written

    if shortage := output_folders(run).shortage_reason(for_corpus, for_drafters):
        raise UserError(shortage)
    return for_corpus + for_drafters


def _lock_drafters(run: Run, methods_by_name: dict[str, str], locks: ExitStack) -> None:
    for name in methods_by_name:
        locks.enter_context(writing_drafter(run.folder, run.checkpoints_folder / name))


def _lock_corpus(run: Run, work: PendingWork, corpus_lock: CorpusLock) -> bool:
    return corpus_lock.acquire(
        write=work.writes_corpus,
        may_wait=not run.config.stage_spec.makes_only_corpus,
        seen_corpus_id=work.snapshot.corpus_id,
    )

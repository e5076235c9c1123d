"""Works out what a command needs, checks all of it, and only then does the work."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from specalign.config.remembered import remember
from specalign.config.schema import Config
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.registry import get_method, method_names
from specalign.drafters.stored import StoredDrafter
from specalign.export.hub import require_pushable
from specalign.stages.download import download
from specalign.stages.evaluate import evaluate, unseen_prompts
from specalign.stages.export import export, require_one_if_needed
from specalign.stages.generate import Generate
from specalign.stages.importing import import_drafter
from specalign.stages.plan import print_plan, require_disk
from specalign.stages.train import Train
from specalign.target.architecture import require_attention_only
from specalign.training.checkpoints import find_checkpoints
from specalign.utils.errors import UserError, require
from specalign.utils.locks import Lock
from specalign.utils.memory import release_memory
from specalign.workspace.run import Run
from specalign.workspace.serving import connect, servable, worth_training

log = logging.getLogger(__name__)


def run_pipeline(config: Config, preset: str | None, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
    run, stage = Run(config, process_group), config.stage
    if stage == "download":
        return process_group.on_main(lambda: download(run))
    if stage == "import":
        require(process_group.size == 1, "stage=import runs on one rank.")
        import_drafter(run)
        return remember(config, preset)
    names = _names_to_train(run)
    _adopt_start(run, names)
    names = worth_training(run, names)
    if stage == "plan":
        return process_group.on_main(lambda: print_plan(run, names))
    trial = connect(run)
    require(not names or config.export.step is None, f"export.step names a checkpoint, and {run.folder} has none.")
    require_one_if_needed(run, names)
    if repository := config.export.push_to:
        process_group.on_main(lambda: require_pushable(repository, config.export.private, config.overwrite))
    with ExitStack() as locks:
        work = _claim(run, names, locks)
        process_group.on_main(lambda: remember(config, preset))
        work.generate_corpus()
        for training in work.trainings:
            release_memory()
            training.execute()
        release_memory()
        if stage in ("all", "evaluate"):
            evaluate(run, _current_drafters(run), stage == "all", trial)
        if stage in ("all", "export"):
            release_memory()
            drafters = _current_drafters(run)
            require(
                drafters or stage == "all",
                f"No checkpoint was trained on this corpus and runs in {config.serve}. Train one, then export.",
            )
            process_group.on_main(lambda: export(run, drafters))


class _Work:
    """What is left to do, as the run folder stands now. Making one writes nothing that a user would miss."""

    def __init__(self, run: Run, names: dict[str, str], corpus_lock: Lock) -> None:
        self.run, self.corpus_lock, stage = run, corpus_lock, run.config.stage
        self.basis = _basis(run, names)
        _ = run.placement  # choosing it checks the device settings
        needs_no_corpus = stage == "export" or (stage == "evaluate" and run.config.eval.path and not _has_trained(run))
        generate = Generate(run, bool(names)) if names or run.corpus or not needs_no_corpus else None
        if stage in ("all", "evaluate"):
            _check_evaluation(run, generate)
        self.generate, self.writes_corpus = generate, bool(generate and generate.is_needed)
        self.trainings = [Train(run, generate, method, name) for name, method in names.items()] if generate else []

    def generate_corpus(self) -> None:
        if self.generate and self.writes_corpus:
            aux_layer_ids = [layer_id for training in self.trainings for layer_id in training.aux_layer_ids]
            self.generate.execute(aux_layer_ids + _likely_aux_layer_ids(self.run))
            self.run.process_group.on_main(lambda: self.corpus_lock.acquire(write=False, wait=True))
        elif self.generate:
            self.generate.reuse()


def _claim(run: Run, names: dict[str, str], locks: ExitStack) -> _Work:
    """Checks, locks, and checks again if another command has changed the run in between. Rank 0 holds the locks."""
    process_group, folder = run.process_group, run.corpus_folder.resolve()
    corpus_lock = locks.enter_context(Lock(folder.with_name(f".{folder.name}.lock")))
    work = _Work(run, names, corpus_lock)
    reserved_bytes = process_group.on_main(lambda: require_disk(run, work.generate, work.trainings))
    process_group.on_main(lambda: _lock_drafters(run, names, locks))
    while not process_group.on_main(partial(_lock_corpus, work)) or work.basis != _basis(run, names):
        corpus_lock.release()
        work = _Work(run, names, corpus_lock)
    if work.generate:
        work.generate.reserved_bytes = reserved_bytes
    return work


def _basis(run: Run, names: dict[str, str]) -> tuple:
    def look() -> tuple:
        steps = [sorted((run.checkpoints_folder / name).glob("step-*")) for name in names]
        return run.corpus and run.corpus.id, steps

    return run.process_group.on_main(look)


def _lock_drafters(run: Run, names: dict[str, str], locks: ExitStack) -> None:
    for name in names:
        require(
            locks.enter_context(run.lock(f"checkpoints-{name}")).acquire(write=True),
            f"Another command is writing {run.checkpoints_folder / name}. Wait for it, stop it, or give another name.",
        )


def _lock_corpus(work: _Work) -> bool:
    """False after waiting for another command to write the corpus, as the jobs of a sweep do."""
    run, lock = work.run, work.corpus_lock
    if lock.acquire(write=work.writes_corpus):
        return True
    if lock.acquire(write=False):
        require(
            not run.corpus or run.corpus.id != work.basis[0],
            f"Another command is reading {run.corpus_folder}, so it cannot be replaced. Wait for it, or stop it.",
        )
        return False
    require(run.config.stage != "generate", f"Another command is writing {run.corpus_folder}. Wait for it, or stop it.")
    log.info("Waiting for the command that is writing %s.", run.corpus_folder)
    lock.acquire(write=False, wait=True)
    return False


def _names_to_train(run: Run) -> dict[str, str]:
    """The method of each drafter that this command trains, by name."""
    config = run.config
    if config.stage in method_names():
        return {config.name or config.stage: config.stage}
    if config.stage == "generate":
        return {}
    if config.stage in ("evaluate", "export"):
        if _checkpoints(run) or (config.stage == "evaluate" and not config.name):
            return {}
        if config.name:
            existing = ", ".join(sorted(path.name for path in run.checkpoints_folder.glob("[!.]*"))) or "none"
            require(
                config.name in method_names(), f"{run.folder} has no drafter named {config.name}. It has: {existing}."
            )
            return {config.name: config.name}
    methods = method_names() if config.methods is None else config.methods
    if config.methods is None and not (config.draft.model or config.draft.layers or config.draft.num_layers):
        skipped = [method for method in methods if config.method(method).needs_draft_model]
        methods = [method for method in methods if method not in skipped]
        reason = (
            "a rounded copy of the target has little to learn" if config.draft.quantise else "draft.model is not set"
        )
        log.info("Skipping %s: %s.", ", ".join(skipped), reason)
    require(
        config.name is None or len(methods) == 1,
        "name is for one drafter, and stage=all trains several. Give a method as the stage, or methods=[one].",
    )
    return {config.name or method: method for method in methods}


def _adopt_start(run: Run, names: dict[str, str]) -> None:
    """Gives the method of train.warm_start the settings that its weights fix, before anything reads them."""
    if not names or not (start := run.start):
        return
    heirs = [name for name, method in names.items() if method == start.method]
    require(heirs, f"train.warm_start is of the method {start.method}, and this command trains {', '.join(names)}.")
    require(
        start.folder.parent != (run.checkpoints_folder / heirs[0]).resolve(),
        f"Training {heirs[0]} would replace train.warm_start, which is one of its checkpoints. Give another name.",
    )
    settings = run.config.method(start.method)
    draft = run.draft if settings.needs_draft_model else None
    fixed = get_method(start.method).warm_start_settings(settings, start.folder, run.source, draft)
    log.info("%s continues from %s, whose weights fix its shape and vocabulary.", heirs[0], start.folder)
    setattr(run.config, start.method, replace(settings, **fixed))


def _check_evaluation(run: Run, generate: Generate | None) -> None:
    if run.eval_prompts:
        unseen = unseen_prompts(run, generate.seen_keys() if generate else set())
        log.info("%s has %d prompts to evaluate on.", run.config.eval.path, len(unseen))
    longest = max(run.config.eval.context_lengths, default=0)
    require(
        not longest or longest + run.config.eval.max_new_tokens <= run.context_length,
        f"eval.context_lengths has {longest}, which with eval.max_new_tokens exceeds the target's context of "
        f"{run.context_length}.",
    )
    if run.draft:
        require_attention_only(run.draft.name, run.draft.config)
        VocabularyAlignment.between(run.source, run.draft, run.source.text_config.vocab_size)


def _likely_aux_layer_ids(run: Run) -> list[int]:
    """What later commands will want from the feature cache, with the settings as they are now."""
    aux_layer_ids: list[int] = []
    for name in method_names() if run.config.methods is None else run.config.methods:
        settings = run.config.method(name)
        if not settings.needs_draft_model:
            try:
                aux_layer_ids += get_method(name).prepare(settings, run.source, None)
            except UserError:
                continue  # the command that trains this method will report it
    return aux_layer_ids


def _checkpoints(run: Run) -> dict[str, list[StoredDrafter]]:
    return run.process_group.on_main(lambda: find_checkpoints(run.checkpoints_folder, run.config.name))


def _has_trained(run: Run) -> bool:
    return any(checkpoints[-1].manifest.corpus for checkpoints in _checkpoints(run).values())


def _current_drafters(run: Run) -> dict[str, list[StoredDrafter]]:
    """Those that `serve` runs, imported or of this corpus. Another corpus may have trained on what is now held out."""
    current, corpus = {}, run.corpus
    for name, checkpoints in _checkpoints(run).items():
        if corpus is None or all(stored.manifest.corpus in (None, corpus.id) for stored in checkpoints):
            current[name] = checkpoints
            if (last := checkpoints[-1]).step < last.manifest.num_steps:
                log.warning("%s is unfinished, at step %d of %d.", name, last.step, last.manifest.num_steps)
        else:
            log.warning("%s is left out: it was trained on another corpus. Train it again with overwrite=true.", name)
    return servable(run, current)

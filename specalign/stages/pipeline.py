"""Works out what a command needs, checks all of it, and only then does the work."""

import logging

from specalign.drafters.distill.alignment import Alignment
from specalign.drafters.registry import get_method, method_names
from specalign.drafters.stored import StoredDrafter
from specalign.errors import UserError, require
from specalign.stages.configuration import remember
from specalign.stages.evaluate import evaluate, unseen_prompts
from specalign.stages.export import export
from specalign.stages.generate import Generate
from specalign.stages.run import Run
from specalign.stages.schema import Config
from specalign.stages.train import Train
from specalign.target.architecture import require_attention_only
from specalign.training.checkpoints import find_checkpoints

log = logging.getLogger(__name__)


def run_pipeline(config: Config, preset: str | None) -> None:
    run, stage = Run(config), config.stage
    names = _names_to_train(run)
    does_without_corpus = stage == "export" or (stage == "evaluate" and config.eval.path and not _checkpoints(run))
    generate = Generate(run, bool(names)) if names or run.corpus or not does_without_corpus else None
    if stage in ("all", "evaluate"):
        _check_evaluation(run, generate)
    trainings = [Train(run, generate, method, name) for name, method in names.items()] if generate else []
    remember(config, preset)

    if generate:
        generate.execute([tap for training in trainings for tap in training.taps] + _likely_taps(run))
    for training in trainings:
        training.execute()
    if stage in ("all", "evaluate"):
        evaluate(run, _current_drafters(run), reuse=stage == "all")
    if stage in ("all", "export"):
        drafters = _current_drafters(run)
        require(drafters or stage == "all", "No checkpoint was trained on this corpus. Train one, then export.")
        export(run, drafters)


def _names_to_train(run: Run) -> dict[str, str]:
    """The method of each drafter that this command trains, by name."""
    config = run.config
    if config.stage in method_names():
        return {config.name or config.stage: config.stage}
    existing = find_checkpoints(run.checkpoints_folder)
    if config.stage == "generate" or (config.stage != "all" and config.name in existing):
        return {}
    if config.stage != "all" and config.name:
        require(
            config.name in method_names(),
            f"{run.folder} has no drafter named {config.name}. It has: {', '.join(existing) or 'none'}.",
        )
        return {config.name: config.name}
    if config.stage == "evaluate" or (config.stage == "export" and existing):
        return {}
    methods = method_names() if config.methods is None else config.methods
    if config.methods is None and not run.draft:
        skipped = [method for method in methods if config.method(method).needs_draft_model]
        methods = [method for method in methods if method not in skipped]
        log.info("Skipping %s: draft.model is not set.", ", ".join(skipped))
    require(
        config.name is None or len(methods) == 1,
        "name is for one drafter, and stage=all trains several. Give a method as the stage, or methods=[one].",
    )
    return {config.name or method: method for method in methods}


def _check_evaluation(run: Run, generate: Generate | None) -> None:
    if run.eval_prompts:
        unseen = unseen_prompts(run, generate.seen_keys() if generate else set())
        log.info("%s has %d prompts to evaluate on.", run.config.eval.path, len(unseen))
    if run.draft:
        require_attention_only(run.draft.name, run.draft.config)
        Alignment.between(run.source, run.draft, run.source.text_config.vocab_size)


def _likely_taps(run: Run) -> list[int]:
    """What later commands will want from the feature cache, with the settings as they are now."""
    taps: list[int] = []
    for name in method_names() if run.config.methods is None else run.config.methods:
        settings = run.config.method(name)
        if not settings.needs_draft_model:
            try:
                taps += get_method(name).prepare(settings, run.source, None)
            except UserError:
                continue  # the command that trains this method will report it
    return taps


def _checkpoints(run: Run) -> dict[str, list[StoredDrafter]]:
    found = find_checkpoints(run.checkpoints_folder)
    return {name: checkpoints for name, checkpoints in found.items() if run.config.name in (None, name)}


def _current_drafters(run: Run) -> dict[str, list[StoredDrafter]]:
    """The checkpoints that belong to this corpus. Another one may have trained on what is now held out."""
    current, corpus = {}, run.corpus
    for name, checkpoints in _checkpoints(run).items():
        if corpus is None or all(stored.manifest["corpus"] == corpus.id for stored in checkpoints):
            current[name] = checkpoints
        else:
            log.warning("%s is left out: it was trained on another corpus. Train it again with overwrite=true.", name)
    return current

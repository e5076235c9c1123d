"""Decides which drafters a command trains, and which of the run's drafters it evaluates and exports."""

import logging
import re
from dataclasses import replace

from specalign.config.schema import Config
from specalign.config.stage_table import Trains
from specalign.drafters.registry import get_method, method_names
from specalign.drafters.stored import StoredDrafter
from specalign.training.checkpoints import find_checkpoints
from specalign.utils.errors import require
from specalign.workspace.run import Run
from specalign.workspace.serving import servable, worth_training

log = logging.getLogger(__name__)

_MAX_VALUE_LENGTH = 40  # of a setting in a drafter's name


def choose_drafters_to_train(run: Run) -> dict[str, str]:
    """Returns the method of each drafter that this command trains, by the drafter's name.

    It also writes the settings that a warm start fixes into `run.config`, so call it before anything reads those.
    """
    methods_by_name = _requested_drafters(run)
    if methods_by_name and run.start:
        _apply_warm_start(run, run.start, methods_by_name)
    return worth_training(run, methods_by_name)


def current_drafters(run: Run) -> dict[str, list[StoredDrafter]]:
    """Returns the checkpoints of each drafter that can be evaluated and exported, by the drafter's name.

    It leaves out a drafter that the engine of `serve` cannot run. It also leaves out one that was trained on another
    corpus, since that may have included prompts that are now held out.
    """
    corpus = run.corpus
    current = {}
    all_drafters = _checkpoints(run)
    for name, checkpoints in all_drafters.items():
        # An imported drafter has no corpus.
        if corpus and any(
            checkpoint.manifest.corpus not in (None, *corpus.manifest.own_ids) for checkpoint in checkpoints
        ):
            log.warning("%s is left out: it was trained on another corpus. Train it again with overwrite=true.", name)
            continue

        current[name] = checkpoints
        last = checkpoints[-1]
        if last.step < last.manifest.num_steps:
            log.warning("%s is unfinished, at step %d of %d.", name, last.step, last.manifest.num_steps)

    require(
        current or not all_drafters,
        f"The corpus in {run.corpus_folder} has been replaced since {', '.join(all_drafters)} trained, so held-out "
        "prompts may have been trained on. Train again with overwrite=true, or measure a checkpoint in another "
        "run_dir with stage=import.",
    )
    return servable(run, current)


def has_trained_drafter(run: Run) -> bool:
    """Returns whether any of the command's drafters was trained on a corpus, and not just imported."""
    return any(checkpoints[-1].manifest.corpus for checkpoints in _checkpoints(run).values())


def _checkpoints(run: Run) -> dict[str, list[StoredDrafter]]:
    """Reads the checkpoints of the drafter that `name` gives, or else of every drafter."""
    return run.process_group.on_main(lambda: find_checkpoints(run.checkpoints_folder, run.config.name))


def _requested_drafters(run: Run) -> dict[str, str]:
    """Returns the drafters that the stage asks for, whether or not the engine of `serve` can run them."""
    config = run.config
    trains = config.stage_spec.trains

    if trains is Trains.NOTHING:
        return {}
    if trains is Trains.ITS_METHOD:
        return {_drafter_name(config, config.stage): config.stage}
    if trains is Trains.ALL_METHODS:
        return _drafter_for_each_method(run)

    # The remaining stages train only what is missing.
    if _checkpoints(run):
        return {}
    if config.name:
        existing = ", ".join(sorted(path.name for path in run.checkpoints_folder.glob("[!.]*"))) or "none"
        require(config.name in method_names(), f"{run.folder} has no drafter named {config.name}. It has: {existing}.")
        return {config.name: config.name}
    if trains is Trains.ALL_IF_MISSING:
        return _drafter_for_each_method(run)
    return {}


def _drafter_for_each_method(run: Run) -> dict[str, str]:
    config = run.config
    methods = [method for method in config.chosen_methods if config.methods is not None or _applies(run, method)]
    has_draft_to_train = bool(config.draft.model or config.draft.layers or config.draft.num_layers)

    if config.methods is None and not has_draft_to_train:
        skipped = [method for method in methods if config.method(method).needs_draft_model]
        methods = [method for method in methods if method not in skipped]
        if config.draft.quantise:
            reason = "a quantised copy of the target has little to learn"
        else:
            reason = "draft.model is not set"
        log.info("Skipping %s: %s.", ", ".join(skipped), reason)

    require(
        config.name is None or len(methods) == 1,
        "name is for one drafter, and stage=all trains several. Give a method as the stage, or methods=[one].",
    )
    return {_drafter_name(config, method): method for method in methods}


def _drafter_name(config: Config, method: str) -> str:
    """Returns `name`, or else the method with the values of those keys of `name_by` that its training reads."""
    parts = [method]
    for key in config.name_by:
        if key == "seed" or key.startswith(("train.", f"{method}.")):
            value = re.sub(r"[^\w.+-]+", "_", str(config.get(key))).strip("_")[-_MAX_VALUE_LENGTH:]
            parts.append(f"{key.rpartition('.')[2]}={value}")
    return config.name or "-".join(parts)


def _applies(run: Run, method: str) -> bool:
    if run.start_of(method):
        return True  # the start may bring what the target lacks
    reason = get_method(method).unsupported_reason(run.config.method(method), run.source)
    if reason:
        log.info("Skipping %s: %s.", method, reason)
    return reason is None


def _apply_warm_start(run: Run, warm_start: StoredDrafter, methods_by_name: dict[str, str]) -> None:
    """Replaces those settings of the warm start's method that its weights fix, such as its shape and vocabulary."""
    method = warm_start.method
    continuing = [name for name in methods_by_name if methods_by_name[name] == method]
    require(
        continuing,
        f"train.warm_start is of the method {method}, and this command trains {', '.join(methods_by_name)}.",
    )

    name = continuing[0]
    require(
        warm_start.folder.parent != (run.checkpoints_folder / name).resolve(),
        f"Training {name} would replace train.warm_start, which is one of its checkpoints. Give another name.",
    )

    settings = run.config.method(method)
    draft = run.draft if settings.needs_draft_model else None
    fixed = get_method(method).warm_start_settings(settings, warm_start.folder, run.source, draft)
    log.info("%s continues from %s, whose weights fix its shape and vocabulary.", name, warm_start.folder)
    setattr(run.config, method, replace(settings, **fixed))

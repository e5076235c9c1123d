"""stage=import: converts a published drafter, and stores it as step 0 of one of the run's drafters."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from specalign.data.prompts import spread_over_categories
from specalign.data.recipe import Recipe
from specalign.data.splits import MIN_GROUPS, VALIDATION
from specalign.drafters.formats.manifest import CheckpointManifest, Origin, Validation
from specalign.drafters.formats.portable import PortableWeights, read_portable, write_portable
from specalign.drafters.method import PortableMethod
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.trial import Trial, try_drafter
from specalign.generation.additions import first_addition, read_given_prompts
from specalign.target.hub import hub_revision
from specalign.training.checkpoints import read_checkpoints, staged_checkpoint
from specalign.utils.errors import require
from specalign.utils.files import remove_folder
from specalign.utils.machine import describe_software
from specalign.workspace.evaluation.prompts import corpus_prompts
from specalign.workspace.locking import writing_drafter
from specalign.workspace.recipes import import_recipe
from specalign.workspace.reuse import can_reuse_checkpoint
from specalign.workspace.run import Run
from specalign.workspace.serving import require_servable

log = logging.getLogger(__name__)

_DEFAULT_NAME = "imported"
_MIN_USEFUL_ACCEPTED_LENGTH = 1.05  # a drafter that is never accepted has 1
_NUM_TRIAL_PROMPTS = 4


@dataclass(frozen=True)
class _Conversion:
    """Holds one way of reading a published drafter, and how it did on a few trial prompts."""

    weights: PortableWeights
    aux_layer_ids: list[int]
    trial: Trial


def import_drafter(run: Run) -> str:
    """Imports `imported.model` unless the run already has it, and returns the drafter's name."""
    require(run.process_group.size == 1, "stage=import runs on one rank.")
    published = _find_importable(run)
    recipe = import_recipe(run, published)
    name = run.config.name or _DEFAULT_NAME
    folder = run.checkpoints_folder / name

    with writing_drafter(run.folder, folder):
        earlier = read_checkpoints(folder)
        if earlier and can_reuse_checkpoint(run, earlier[-1], recipe):
            log.info("import: %s already holds %s.", folder, run.config.imported.model)
            return name

        _write_checkpoint(run, name, published, recipe)
        for checkpoint in earlier:
            if checkpoint.step != 0:  # step 0 has just been replaced
                remove_folder(checkpoint.folder)

    log.info("import: wrote %s.", folder / "step-0")
    return name


def _find_importable(run: Run) -> StoredDrafter:
    settings = run.config.imported
    published = StoredDrafter.find(str(settings.model), settings.revision)
    require(
        isinstance(get_method(published.method), PortableMethod),
        f"{settings.model} is not a drafter that specalign reads. If it is a language model, give it as draft.model.",
    )

    corpus = run.corpus
    require(
        corpus is None or corpus.manifest.target.fingerprint == run.source.fingerprint,
        f"The corpus in {run.corpus_folder} is of another target than {run.source.name}. Use another run_dir.",
    )
    return published


def _write_checkpoint(run: Run, name: str, published: StoredDrafter, recipe: Recipe) -> None:
    conversion = _best_conversion(run, published)

    location = str(run.config.imported.model)
    if Path(location).expanduser().is_dir():
        location = str(published.folder)  # the absolute path
    manifest = CheckpointManifest(
        name=name,
        method=published.method,
        step=0,
        target=run.source.identity(),
        imported=Origin(location, hub_revision(published.folder)),
        recipe=recipe,
        validation=Validation(conversion.trial.accepted_length),
        software=describe_software(),
    )

    config, tensors = conversion.weights
    with staged_checkpoint(run.checkpoints_folder, manifest) as staging:
        write_portable(staging, config, tensors)
        # A drafter that the user's engine would run wrongly is refused here, before it replaces anything.
        require_servable(run, StoredDrafter(staging, manifest))


def _best_conversion(run: Run, published: StoredDrafter) -> _Conversion:
    """Tries each way of reading the drafter's config, and returns the one that predicts the target best.

    A drafter that is given the wrong aux layers loads without an error, so only running it shows which way is right.
    """
    published.warn_if_trained_for_another(run.source)
    prompts = _trial_prompts(run)
    interpretations = (
        published.interpretations(run.target) if published.is_published else [read_portable(published.folder)]
    )

    conversions = []
    for weights in interpretations:
        proposer = published.load_interpretation(weights, run.target)
        trial = try_drafter(run.target, proposer, prompts)
        conversions.append(_Conversion(weights, list(proposer.aux_layer_ids), trial))
    best = max(conversions, key=lambda conversion: conversion.trial.log_likelihood)

    if len(conversions) > 1:
        scores = [f"{conversion.aux_layer_ids} {conversion.trial.log_likelihood:.1f}" for conversion in conversions]
        log.info(
            "import: the config's layer ids are ambiguous. By log-likelihood (%s), they are %s.",
            ", ".join(scores),
            best.aux_layer_ids,
        )

    # The evaluation prompts may show how good it is, since nothing is chosen on them.
    length = best.trial.accepted_length
    if not prompts and run.eval_prompts:
        prompts = [prompt.token_ids for prompt in spread_over_categories(run.eval_prompts, _NUM_TRIAL_PROMPTS)]
        length = try_drafter(
            run.target, published.load_interpretation(best.weights, run.target), prompts
        ).accepted_length

    where = "a few of the run's prompts" if prompts else "a few general prompts"
    log.info("import: its accepted length is %.2f on %s.", length, where)
    if length < _MIN_USEFUL_ACCEPTED_LENGTH:
        remedy = "" if prompts else " If it is for a narrow domain, give such prompts as data.path."
        log.warning("%s accepts almost none of its drafts. Was it trained for that model?%s", run.source.name, remedy)
    return best


def _trial_prompts(run: Run) -> list[list[int]]:
    """Returns a few validation prompts of the corpus, or of the one that `data.path` will make. There may be none."""
    prompts = corpus_prompts(run, VALIDATION)
    if not prompts and run.config.data.names_prompts:
        given = read_given_prompts(run)
        prompts = list(given.open()[:MIN_GROUPS])
        if len(np.unique(given.open().first_turn_keys())) >= MIN_GROUPS:
            addition = first_addition(run, given, replaced=None)
            prompts = list(addition.prompts[addition.splits == VALIDATION])
    return [prompt.token_ids for prompt in spread_over_categories(prompts, _NUM_TRIAL_PROMPTS)]

"""stage=import: a published drafter becomes one of the run's, at step 0."""

import logging
from pathlib import Path

from specalign.data import recipe as inputs
from specalign.drafters.formats.manifest import (
    CheckpointManifest,
    Origin,
    Validation,
)
from specalign.drafters.formats.portable import PortableWeights, read_portable, write_portable
from specalign.drafters.method import PortableMethod
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.trial import try_drafter
from specalign.target.source import hub_revision
from specalign.training.checkpoints import read_checkpoints, staged_checkpoint
from specalign.utils.errors import require
from specalign.utils.files import remove_folder
from specalign.utils.machine import describe_software
from specalign.workspace.run import Run
from specalign.workspace.serving import require_servable

log = logging.getLogger(__name__)

DEFAULT_NAME = "imported"
_USELESS_LENGTH = 1.05


def import_drafter(run: Run) -> None:
    settings, name = run.config.imported, run.config.name or DEFAULT_NAME
    stored = StoredDrafter.find(str(settings.model), settings.revision)
    require(
        isinstance(get_method(stored.method), PortableMethod),
        f"{settings.model} is not a drafter that specalign reads. If it is a language model, give it as draft.model.",
    )
    require(
        not (corpus := run.corpus) or corpus.manifest.target.fingerprint == run.source.fingerprint,
        f"The corpus in {run.corpus_folder} is of another target than {run.source.name}. Use another run_dir.",
    )
    folder = run.checkpoints_folder / name
    recipe = {
        "stage": "import",
        inputs.IMPORTED: stored.fingerprint,
        inputs.TARGET: run.source.fingerprint,
    }
    with run.lock(f"checkpoints-{name}") as lock:
        require(lock.acquire(write=True), f"Another command is writing {folder}. Wait for it, or give another name.")
        earlier = read_checkpoints(folder)
        if earlier and run.can_reuse(f"The drafter in {folder}", earlier[-1].manifest.recipe, recipe, "name"):
            log.info("import: %s already holds %s.", folder, settings.model)
            return
        (config, tensors), accepted_length = _best_reading(run, stored)
        origin = str(stored.folder) if Path(str(settings.model)).expanduser().is_dir() else settings.model
        manifest = CheckpointManifest(
            name=name,
            method=stored.method,
            step=0,
            target=run.source.identity(),
            imported=Origin(str(origin), hub_revision(stored.folder)),
            recipe=recipe,
            validation=Validation(accepted_length),
            software=describe_software(),
        )
        with staged_checkpoint(run.checkpoints_folder, manifest) as staging:
            write_portable(staging, config, tensors)
            # What the user's engine would run wrongly is refused while nothing has been replaced.
            require_servable(run, StoredDrafter(staging, manifest))
        for checkpoint in earlier:
            if checkpoint.step:
                remove_folder(checkpoint.folder)
    log.info(
        "import: wrote %s. Evaluate or export it with name=%s, or give it as train.warm_start.", folder / "step-0", name
    )


def _best_reading(run: Run, stored: StoredDrafter) -> tuple[PortableWeights, float]:
    """With its accepted length. A misread drafter loads as well as a sound one, so each reading is tried."""
    stored.warn_if_trained_for_another(run.source)
    trials = []
    for weights in stored.readings(run.target) if stored.is_published else [read_portable(stored.folder)]:
        proposer = stored.load_reading(weights, run.target)
        trials.append((weights, try_drafter(run.target, proposer), proposer.aux_layer_ids))
    weights, trial, aux_layer_ids = max(trials, key=lambda entry: entry[1].log_likelihood)
    if len(trials) > 1:
        scores = ", ".join(f"{list(layers)} {each.log_likelihood:.1f}" for _, each, layers in trials)
        log.info(
            "import: the config's layer ids are ambiguous. By log-likelihood (%s), they are %s.",
            scores,
            list(aux_layer_ids),
        )
    log.info("import: its accepted length is %.2f on a few trial prompts.", trial.accepted_length)
    if trial.accepted_length < _USELESS_LENGTH:
        log.warning("%s accepts almost none of its drafts. Was it trained for that model?", run.source.name)
    return weights, trial.accepted_length

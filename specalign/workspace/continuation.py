"""Lets a drafter continue its training after the corpus has grown, or has been answered by a new target.

The checkpoints from before move to earlier-checkpoints/<name>/<corpus id>/, and the best of them is the warm start.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from specalign.data import recipe as inputs
from specalign.data.recipe import Recipe, changed_inputs
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.drafters.stored import StoredDrafter
from specalign.training.checkpoints import best_checkpoint, only_validated, read_checkpoints
from specalign.utils.files import hidden_sibling

log = logging.getLogger(__name__)

_ARCHIVE_FOLDER = "earlier-checkpoints"

# These may differ from those of the drafter that is continued, since they do not shape its weights.
_FREE_INPUTS = (inputs.CORPUS, inputs.TARGET, inputs.ROWS_PER_STEP, "seed")
_FREE_METHOD_KEYS = ("learning_rate", "epochs")


def is_continued(checkpoints: Sequence[StoredDrafter], wanted: Recipe, earlier_corpus_ids: Sequence[str]) -> bool:
    """Returns whether these are checkpoints of the same kind of drafter, from an earlier state of the corpus."""
    if not checkpoints or any(checkpoint.manifest.corpus not in earlier_corpus_ids for checkpoint in checkpoints):
        return False

    free_keys = {*_FREE_INPUTS, *(f"{checkpoints[-1].method}.{key}" for key in _FREE_METHOD_KEYS)}
    changes = changed_inputs(checkpoints[-1].manifest.recipe, wanted)
    return all(change.key in free_keys or change.key.startswith("train.") for change in changes)


def archive(run_folder: Path, checkpoints: Sequence[StoredDrafter]) -> None:
    """Moves the folder of these checkpoints aside, in one rename."""
    last = checkpoints[-1]
    destination = run_folder / _ARCHIVE_FOLDER / last.name / str(last.manifest.corpus)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.exists():
        destination.rename(hidden_sibling(destination))
    last.folder.parent.rename(destination)
    log.info("%s: its checkpoints from before the corpus changed are kept in %s.", last.name, destination)


def find_predecessor(
    run_folder: Path, name: str, wanted: Recipe, earlier_corpus_ids: Sequence[str]
) -> StoredDrafter | None:
    """Returns the best archived checkpoint of the latest training that this drafter can continue."""
    for corpus_id in reversed(earlier_corpus_ids):
        validated = only_validated(read_checkpoints(run_folder / _ARCHIVE_FOLDER / name / corpus_id))
        if is_continued(validated, wanted, earlier_corpus_ids):
            return best_checkpoint(validated)
    return None


def is_archived(run_folder: Path, manifest: CheckpointManifest) -> bool:
    """Returns whether the archive has the checkpoint with this manifest."""
    folder = run_folder / _ARCHIVE_FOLDER / manifest.name / str(manifest.corpus) / f"step-{manifest.step}"
    return folder.is_dir() and StoredDrafter.open(folder).manifest == manifest

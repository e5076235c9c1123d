"""Decides whether work in the run folder can be reused, by comparing the recipe that made it with this command's."""

import logging
from dataclasses import dataclass
from pathlib import Path

from specalign.config.remembered import corpus_settings
from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.prompts import digest_conversations, stream_conversations
from specalign.data.readers.sources import is_gone, stamp_files
from specalign.data.recipe import Recipe, changed_inputs, describe_changes, wording
from specalign.drafters.stored import StoredDrafter
from specalign.training.checkpoints import read_checkpoints
from specalign.utils.errors import require
from specalign.workspace.recipes import corpus_recipe
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

CORPUS_LOCATION_KEYS = "run_dir or corpus.path"


def can_reuse(run: Run, description: str, *, stored: Recipe, wanted: Recipe, location_keys: str) -> bool:
    """Returns True if the recipes agree. If they differ, returns False under `overwrite=true`, and otherwise raises.

    The error starts with `description`, and suggests changing `location_keys` to keep both versions of the work.
    """
    changes = changed_inputs(stored, wanted)
    if not changes:
        return True

    difference = f"{description} was made with other inputs:{describe_changes(changes)}"
    require(run.config.overwrite, f"{difference}\nUse another {location_keys}, or overwrite=true to replace it.")
    log.info("%s\nIt will be replaced.", difference)
    return False


def can_reuse_corpus(run: Run, corpus: Corpus, *, may_replace: bool) -> bool:
    """Returns True if the corpus is used as it is, and False if it is to be replaced. Raises if neither is allowed."""
    wanted = corpus_recipe(run)
    if gone := _deleted_prompt_source(run, corpus):
        log.warning("%s is gone, so the corpus is taken to be up to date with it.", gone)
    else:
        wanted[inputs.PROMPTS] = run.process_group.on_main(lambda: _digest_prompts(run, corpus))

    stored = dict(corpus.manifest.recipe)
    if not run.config.stage_spec.sets_run_seed:
        # In this stage, another seed asks for another drafter or evaluation, and not for other answers.
        stored.pop("seed", None)

    description = f"The corpus in {corpus.folder}"
    if not may_replace:
        _require_same_settings(run, description, stored=stored, wanted=wanted)
        return True
    if can_reuse(run, description, stored=stored, wanted=wanted, location_keys=CORPUS_LOCATION_KEYS):
        return True

    foreign = corpus.foreign_files()
    require(not foreign, f"{description} holds files that specalign did not write, such as {foreign[:3]}. Move them.")
    return False


def _digest_prompts(run: Run, corpus: Corpus) -> str:
    """Reads the prompts again only if their files have been touched since the corpus was made."""
    dataset_spec = run.config.data.dataset_spec
    stamp = stamp_files(dataset_spec)
    if stamp is not None and stamp == corpus.manifest.prompt_files:
        return corpus.manifest.recipe[inputs.PROMPTS]
    return digest_conversations(stream_conversations(dataset_spec))


def _deleted_prompt_source(run: Run, corpus: Corpus) -> str | None:
    """Returns a prompt file that no longer exists, provided that the corpus was made from the very same paths."""
    gone = [source.path for source in run.config.data.dataset_spec.sources if is_gone(source.path)]
    if not gone:
        return None

    settings = corpus_settings(run.config)
    has_same_paths = all(corpus.manifest.settings.get(key, []) == settings[key] for key in ("data.path", "data.mix"))
    return gone[0] if has_same_paths else None


def _require_same_settings(run: Run, description: str, *, stored: Recipe, wanted: Recipe) -> None:
    """Checks a corpus that this command cannot replace. Changed prompts give only a warning."""
    changes = changed_inputs(stored, wanted)
    changed_settings = [change for change in changes if change.key != inputs.PROMPTS]
    require(
        not changed_settings,
        f"{description} was made with other inputs:{describe_changes(changed_settings)}\n"
        f"stage={run.config.stage} never replaces a corpus. Use another run_dir, or stage=all with overwrite=true.",
    )
    if changes:
        log.warning("%s is used as it is, though %s have changed since.", description, wording(inputs.PROMPTS))


def can_reuse_checkpoint(run: Run, checkpoint: StoredDrafter, wanted: Recipe) -> bool:
    """Applies `can_reuse` to one checkpoint of a drafter."""
    description = f"The drafter in {checkpoint.folder.parent}"
    return can_reuse(run, description, stored=checkpoint.manifest.recipe, wanted=wanted, location_keys="name")


@dataclass(frozen=True)
class ExistingCheckpoints:
    """Holds the checkpoints that a drafter has before this command trains it, oldest first."""

    current: list[StoredDrafter]  # made with this command's recipe
    outdated: list[StoredDrafter]  # made with another, and to be replaced

    @property
    def is_finished(self) -> bool:
        """Whether training has already reached its last step."""
        if not self.current:
            return False
        last = self.current[-1]
        return last.step >= last.manifest.num_steps

    def current_bytes(self) -> int:
        """Returns the disk space that the current checkpoints take."""
        return sum(path.stat().st_size for checkpoint in self.current for path in checkpoint.folder.rglob("*"))


def find_existing_checkpoints(run: Run, drafter_folder: Path, wanted: Recipe) -> ExistingCheckpoints:
    """Sorts a drafter's checkpoints by their recipes. Raises if any is outdated and `overwrite` is not set."""
    current = []
    outdated = []
    for checkpoint in run.process_group.on_main(lambda: read_checkpoints(drafter_folder)):
        if changed_inputs(checkpoint.manifest.recipe, wanted):
            outdated.append(checkpoint)
        else:
            current.append(checkpoint)

    if outdated:
        can_reuse_checkpoint(run, outdated[-1], wanted)  # raises, or logs that the drafter will be replaced
    return ExistingCheckpoints(current, outdated)

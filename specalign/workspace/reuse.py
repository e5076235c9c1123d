"""Decides whether work in the run folder can be reused, by comparing the recipe that made it with this command's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specalign.config.remembered import corpus_settings
from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.prompts import digest_conversations, stream_conversations
from specalign.data.readers.sources import is_gone, stamp_files
from specalign.data.recipe import ChangedInput, Recipe, changed_inputs, describe_changes, wording
from specalign.drafters.stored import StoredDrafter
from specalign.training.checkpoints import read_checkpoints
from specalign.utils.errors import require
from specalign.utils.paths import folder_bytes
from specalign.workspace.continuation import is_continued
from specalign.workspace.recipes import corpus_recipe
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

CORPUS_LOCATION_KEYS = "run_dir or corpus.path"

_PROMPT_INPUTS = {inputs.PROMPTS, inputs.SYNTHETIC_ROWS, inputs.DESCRIBE}
_TOKENISING_INPUTS = {inputs.TARGET_TOKENIZER, inputs.TARGET_CHAT_TEMPLATE, inputs.TEMPLATE_KWARGS, "data.thinking"}


def can_reuse(run: Run, description: str, *, stored: Recipe, wanted: Recipe, location_keys: str) -> bool:
    """Returns True if the recipes agree. If they differ, returns False under `overwrite=true`, and otherwise raises.

    The error starts with `description`, and suggests changing `location_keys` to keep both versions of the work.
    """
    changes = changed_inputs(stored, wanted)
    if changes:
        _require_overwrite(run, description, changes, location_keys)
    return not changes


def _require_overwrite(run: Run, description: str, changes: Sequence[ChangedInput], location_keys: str) -> None:
    difference = f"{description} was made with other inputs:{describe_changes(changes)}"
    require(run.config.overwrite, f"{difference}\nUse another {location_keys}, or overwrite=true to replace it.")
    log.info("%s\nIt will be replaced.", difference)


def corpus_changes(run: Run, corpus: Corpus) -> list[ChangedInput]:
    """Returns the inputs in which this command's corpus would differ from the one on disk."""
    wanted = corpus_recipe(run)
    if not run.config.data.reads_prompts:
        # The target's own prompts are added to the bundled ones of a corpus that has those.
        if not corpus.manifest.has_bundled_prompts:
            wanted[inputs.PROMPTS] = None
    elif gone := _deleted_prompt_source(run, corpus):
        log.warning("%s is gone, so the corpus is taken to be up to date with it.", gone)
    else:
        wanted[inputs.PROMPTS] = run.process_group.on_main(lambda: _digest_prompts(run, corpus))

    stored = dict(corpus.manifest.recipe)
    if not run.config.stage_spec.sets_run_seed:
        # In this stage, another seed asks for another drafter or evaluation, and not for other answers.
        stored.pop("seed", None)
    return changed_inputs(stored, wanted)


def may_only_add_rows(changes: Sequence[ChangedInput]) -> bool:
    """Returns whether more rows could account for these changes. Only reading changed prompts can tell for sure."""
    has_more_synthetic = any(
        change.key == inputs.SYNTHETIC_ROWS and change.wanted > change.stored for change in changes
    )
    allowed = _PROMPT_INPUTS if has_more_synthetic else {inputs.PROMPTS}
    return all(change.key in allowed for change in changes)


def is_new_target_for_same_tokens(changes: Sequence[ChangedInput]) -> bool:
    """Returns whether the target has changed, but not the tokens that a prompt becomes."""
    keys = {change.key for change in changes}
    return inputs.TARGET in keys and keys.isdisjoint(_TOKENISING_INPUTS)


def require_replaceable(run: Run, corpus: Corpus, changes: Sequence[ChangedInput]) -> None:
    """Raises unless `overwrite` is set and the corpus's folder holds nothing of the user's."""
    description = f"The corpus in {corpus.folder}"
    _require_overwrite(run, description, changes, CORPUS_LOCATION_KEYS)

    foreign = corpus.foreign_files()
    require(not foreign, f"{description} holds files that specalign did not write, such as {foreign[:3]}. Move them.")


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


def require_same_settings(run: Run, corpus: Corpus, changes: Sequence[ChangedInput]) -> None:
    """Checks a corpus that this command cannot replace. Changed prompts give only a warning."""
    description = f"The corpus in {corpus.folder}"
    changed_settings = [change for change in changes if change.key not in _PROMPT_INPUTS]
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
    to_archive: Sequence[StoredDrafter] = ()  # trained before the corpus changed; training continues from them

    @property
    def is_finished(self) -> bool:
        """Whether training has already reached its last step."""
        if not self.current:
            return False
        last = self.current[-1]
        return last.step >= last.manifest.num_steps

    def current_bytes(self) -> int:
        """Returns the disk space that the current checkpoints take."""
        return sum(folder_bytes(checkpoint.folder) for checkpoint in self.current)


def find_existing_checkpoints(
    run: Run, drafter_folder: Path, wanted: Recipe, earlier_corpus_ids: Sequence[str] = ()
) -> ExistingCheckpoints:
    """Sorts a drafter's checkpoints by their recipes. Raises if any is outdated and `overwrite` is not set."""
    current = []
    outdated = []
    for checkpoint in run.process_group.on_main(lambda: read_checkpoints(drafter_folder)):
        if changed_inputs(checkpoint.manifest.recipe, wanted):
            outdated.append(checkpoint)
        else:
            current.append(checkpoint)

    if not current and is_continued(outdated, wanted, earlier_corpus_ids):
        return ExistingCheckpoints(current, outdated=[], to_archive=outdated)
    if outdated:
        can_reuse_checkpoint(run, outdated[-1], wanted)  # raises, or logs that the drafter will be replaced
    return ExistingCheckpoints(current, outdated)

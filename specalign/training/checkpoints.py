"""Saves, finds and prunes the checkpoints of a run, which are in <folder>/<drafter name>/step-<N>/.

A validated checkpoint is saved on the schedule, and can be evaluated and exported. An interim checkpoint is saved on a
signal or after `train.save_minutes`, with no validation. It serves only to resume, so an interrupted run ends with the
same checkpoints as an uninterrupted one.

Beside its weights, a checkpoint may have a resume state: a subfolder with the trainer's weights and AdamW's moments.
"""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from specalign.drafters.formats.manifest import MANIFEST, RESUME, CheckpointManifest, write_manifest
from specalign.drafters.method import Method
from specalign.drafters.module import DrafterModule
from specalign.drafters.stored import StoredDrafter
from specalign.training.checksums import is_intact, write_checksums
from specalign.utils.errors import UserError
from specalign.utils.files import remove_folder, remove_leftovers, staged_folder, write_tensors

log = logging.getLogger(__name__)

STATE = "state.safetensors"  # the resume state's file
NUM_RESUMABLE = 2  # checkpoints that keep their resume state, so that there is one to fall back on


@contextmanager
def staged_checkpoint(
    folder: Path, manifest: CheckpointManifest, state: dict[str, Tensor] | None = None
) -> Iterator[Path]:
    """Yields an empty folder for the weights, then adds the other files and moves the checkpoint into place."""
    with staged_folder(_checkpoint_path(folder, manifest)) as staging:
        yield staging
        write_manifest(staging, manifest)
        write_checksums(staging)

        # The resume state has checksums of its own, so that it can be deleted or damaged without affecting the weights.
        if state is not None:
            resume_folder = staging / RESUME
            resume_folder.mkdir()
            write_tensors(resume_folder / STATE, state, {"format_version": "1"})
            write_checksums(resume_folder)


def save_checkpoint(
    folder: Path,
    method: Method,
    module: DrafterModule,
    manifest: CheckpointManifest,
    state: dict[str, Tensor] | None = None,
) -> Path:
    """Saves the module, with the resume `state` if it is given, and returns the checkpoint's folder."""
    with staged_checkpoint(folder, manifest, state) as staging:
        method.save(module, staging)
    return _checkpoint_path(folder, manifest)


def _checkpoint_path(folder: Path, manifest: CheckpointManifest) -> Path:
    return folder / manifest.name / f"step-{manifest.step}"


def read_checkpoints(folder: Path) -> list[StoredDrafter]:
    """Returns the intact checkpoints in one drafter's folder, oldest first."""
    checkpoints = []
    for path in folder.glob("step-*"):
        if is_intact(path) and (path / MANIFEST).exists():
            # The folder's name overrides the manifest's, so that a user can rename or copy a drafter.
            manifest = replace(StoredDrafter.open(path).manifest, name=folder.name)
            checkpoints.append(StoredDrafter(path, manifest))
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step)


def find_checkpoints(folder: Path, name: str | None = None) -> dict[str, list[StoredDrafter]]:
    """Returns the validated checkpoints of each drafter that has any, or only those of the drafter `name`."""
    checkpoints_by_name = {}
    for drafter_folder in sorted(folder.glob("[!.]*")):
        if name is not None and drafter_folder.name != name:
            continue
        if validated := only_validated(read_checkpoints(drafter_folder)):
            checkpoints_by_name[drafter_folder.name] = validated
    return checkpoints_by_name


def only_validated(checkpoints: Sequence[StoredDrafter]) -> list[StoredDrafter]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.manifest.validation is not None]


def best_checkpoint(checkpoints: Sequence[StoredDrafter]) -> StoredDrafter:
    """Returns the checkpoint that did best in validation."""
    return max(checkpoints, key=lambda checkpoint: checkpoint.manifest.selection_key)


def resume_point(checkpoints: Sequence[StoredDrafter]) -> StoredDrafter | None:
    """Returns the latest checkpoint that has an intact resume state. `checkpoints` is oldest first."""
    for checkpoint in reversed(checkpoints):
        resume_folder = checkpoint.folder / RESUME
        if resume_folder.exists() and is_intact(resume_folder):
            return checkpoint
    return None


@dataclass
class CheckpointWriter:
    """Saves one drafter's checkpoints. It removes old ones only after a new one is safely on disk."""

    folder: Path
    manifest: CheckpointManifest  # the fields that all of this training's checkpoints share
    num_kept: int | None  # `train.keep_checkpoints`; None keeps every validated checkpoint
    current: list[StoredDrafter]  # from this training, up to the step that it has reached; oldest first
    superseded: list[StoredDrafter]  # from an earlier training, with other settings or data
    # From this training, but beyond the step that it resumed from. They are left alone until it reaches them again.
    ahead: list[StoredDrafter] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.manifest.name

    def save(
        self, method: Method, module: DrafterModule, manifest: CheckpointManifest, state: dict[str, Tensor] | None
    ) -> None:
        """Saves a checkpoint, in place of any other of the same step, and then prunes."""
        path = _checkpoint_path(self.folder, manifest)
        is_interim = manifest.validation is None
        if is_interim and any(checkpoint.folder == path for checkpoint in self.superseded):
            log.warning("Step %d is not saved, since it would replace a checkpoint that can be used.", manifest.step)
            return

        try:
            _move_aside_if_damaged(path)
            save_checkpoint(self.folder, method, module, manifest, state)
        except OSError as error:
            fallback = f"Step {self.current[-1].step} is intact" if self.current else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save step {manifest.step} of {self.name}: {error}\n"
                f"{fallback}. Free some space, or set train.keep_checkpoints; the same command then resumes."
            ) from error

        self._record(StoredDrafter.open(path))
        self.prune()

    def _record(self, saved: StoredDrafter) -> None:
        """Adds a new checkpoint to `current`, after those that training has now passed, and forgets any it replaced."""
        passed = [checkpoint for checkpoint in self.ahead if checkpoint.step < saved.step]
        self.current += [*passed, saved]
        self.ahead = [checkpoint for checkpoint in self.ahead if checkpoint.step > saved.step]
        self.superseded = [checkpoint for checkpoint in self.superseded if checkpoint.folder != saved.folder]

    def prune(self) -> None:
        """Deletes what these retention rules do not keep:

        1. The latest `num_kept` validated checkpoints are kept.
        2. The best validated checkpoint is kept, however old it is, and so is step 0.
        3. Until training has finished, the latest `NUM_RESUMABLE` checkpoints are kept, even interim ones.
        4. Superseded checkpoints are kept until this training has a validated one after step 0 to replace them.
        5. Of the checkpoints that are kept, only the latest `NUM_RESUMABLE` keep their resume state. That holds after
           training too, so that a damaged final checkpoint can be trained again from the one before it.
        """
        retained = self._retained()
        to_delete = [checkpoint for checkpoint in self.current if checkpoint not in retained]
        self.current = [checkpoint for checkpoint in self.current if checkpoint in retained]

        # Rule 4.
        if any(checkpoint.step for checkpoint in only_validated(self.current)):
            to_delete += self.superseded
            self.superseded = []

        for checkpoint in to_delete:
            remove_folder(checkpoint.folder)

        # Rule 5.
        for checkpoint in self.current[:-NUM_RESUMABLE]:
            _remove_resume_state(checkpoint)
        remove_leftovers(self.folder / self.name)

    def _retained(self) -> list[StoredDrafter]:
        """Returns the checkpoints of `current` that rules 1 to 3 of `prune` keep. Some may appear twice."""
        retained = []
        if validated := only_validated(self.current):
            retained += validated[-self.num_kept :] if self.num_kept else validated
            retained.append(best_checkpoint(validated))
            retained += [checkpoint for checkpoint in validated if checkpoint.step == 0]

        latest = self.current[-1]
        if latest.step != latest.manifest.num_steps:
            retained += self.current[-NUM_RESUMABLE:]
        return retained


def _move_aside_if_damaged(path: Path) -> None:
    """Saves a damaged checkpoint from being overwritten. It may be the user's own edit, or from other settings."""
    if path.exists() and not is_intact(path):
        new_path = path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:4]}"))
        log.info("The damaged checkpoint is kept as %s.", new_path)


def _remove_resume_state(checkpoint: StoredDrafter) -> None:
    remove_leftovers(checkpoint.folder)  # of an earlier removal that was killed
    if (checkpoint.folder / RESUME).exists():
        remove_folder(checkpoint.folder / RESUME)

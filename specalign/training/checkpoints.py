"""The checkpoints of a run: <folder>/<name>/step-<N>/.

An interim checkpoint, from a signal or the clock, has no validation. It serves only to resume, so an interrupted run
ends with the checkpoints of an unbroken one.
"""

import functools
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from specalign.drafters.formats.manifest import CHECKSUMS, MANIFEST, RESUME, CheckpointManifest, write_manifest
from specalign.drafters.method import Method
from specalign.drafters.module import DrafterModule
from specalign.drafters.stored import StoredDrafter
from specalign.utils.errors import UserError
from specalign.utils.files import (
    checksum,
    read_json,
    remove_folder,
    remove_leftovers,
    staged_folder,
    write_json,
    write_tensors,
)

log = logging.getLogger(__name__)

STATE = "state.safetensors"
NUM_RESUMABLE = 2  # so that there is one to fall back on


@contextmanager
def staged_checkpoint(
    folder: Path, manifest: CheckpointManifest, state: dict[str, Tensor] | None = None
) -> Iterator[Path]:
    """Yields a folder for the weights, and completes it."""
    with staged_folder(_path(folder, manifest)) as staging:
        yield staging
        write_manifest(staging, manifest)
        _write_checksums(staging)
        if state is not None:
            (staging / RESUME).mkdir()
            write_tensors(staging / RESUME / STATE, state, {"format_version": "1"})
            _write_checksums(staging / RESUME)


def _path(folder: Path, manifest: CheckpointManifest) -> Path:
    return folder / manifest.name / f"step-{manifest.step}"


def save_checkpoint(
    folder: Path,
    method: Method,
    module: DrafterModule,
    manifest: CheckpointManifest,
    state: dict[str, Tensor] | None = None,
) -> Path:
    with staged_checkpoint(folder, manifest, state) as staging:
        method.save(module, staging)
    return _path(folder, manifest)


def _write_checksums(folder: Path) -> None:
    write_json(folder / CHECKSUMS, {path.name: checksum(path) for path in sorted(folder.iterdir()) if path.is_file()})


def is_intact(folder: Path) -> bool:
    """Says what is wrong, once. The files are read again only when they have changed."""
    try:
        stats = [(path.name, path.stat()) for path in sorted(folder.glob("*"))]
    except FileNotFoundError:
        return False  # a running training has just pruned it
    return _is_intact(folder, tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats))


@functools.cache
def _is_intact(folder: Path, _: object) -> bool:
    try:
        expected = read_json(folder / CHECKSUMS)
        fault = next((f"{name} has changed" for name in expected if checksum(folder / name) != expected[name]), None)
    except UserError:
        fault = f"{CHECKSUMS} is missing or unreadable"
    except FileNotFoundError as error:
        fault = f"{Path(error.filename).name} is missing"
    if fault:
        log.warning("%s is damaged or half-written (%s), and is passed over.", folder, fault)
    return fault is None


def is_interim(checkpoint: StoredDrafter) -> bool:
    return checkpoint.manifest.validation is None


def read_checkpoints(folder: Path) -> list[StoredDrafter]:
    """One drafter's intact checkpoints, oldest first."""
    paths = [path for path in folder.glob("step-*") if is_intact(path) and (path / MANIFEST).exists()]
    # The folder's name counts, so a user can rename or copy a drafter.
    found = [StoredDrafter(path, replace(StoredDrafter.open(path).manifest, name=folder.name)) for path in paths]
    return sorted(found, key=lambda stored: stored.step)


def find_checkpoints(folder: Path, name: str | None = None) -> dict[str, list[StoredDrafter]]:
    """What can be evaluated and exported, by drafter."""
    paths = [path for path in sorted(folder.glob("[!.]*")) if name in (None, path.name)]
    found = {path.name: [stored for stored in read_checkpoints(path) if not is_interim(stored)] for path in paths}
    return {name: checkpoints for name, checkpoints in found.items() if checkpoints}


def best_checkpoint(checkpoints: Sequence[StoredDrafter]) -> StoredDrafter:
    return max(checkpoints, key=lambda stored: stored.manifest.selection_key)


def resume_point(checkpoints: Sequence[StoredDrafter]) -> StoredDrafter | None:
    resumable = (stored for stored in reversed(checkpoints) if (stored.folder / RESUME).exists())
    return next((stored for stored in resumable if is_intact(stored.folder / RESUME)), None)


@dataclass
class CheckpointWriter:
    """Saves one drafter's checkpoints, and only then removes those that are no longer wanted."""

    folder: Path
    manifest: CheckpointManifest  # what all of them share
    num_kept: int | None
    current: list[StoredDrafter]  # oldest first
    superseded: list[StoredDrafter]  # made with other inputs
    ahead: list[StoredDrafter] = field(default_factory=list)  # beyond the step that training resumed from

    @property
    def name(self) -> str:
        return self.manifest.name

    def save(self, method: Method, module: DrafterModule, manifest: CheckpointManifest, state: dict | None) -> None:
        path = _path(self.folder, manifest)
        if manifest.validation is None and any(stored.folder == path for stored in self.superseded):
            log.warning("Step %d is not saved, since it would replace a checkpoint that can be used.", manifest.step)
            return
        try:
            if path.exists() and not is_intact(path):
                # It may be the user's own edit, or from other settings.
                aside = path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:4]}"))
                log.info("The damaged checkpoint is kept as %s.", aside)
            save_checkpoint(self.folder, method, module, manifest, state)
        except OSError as error:
            kept = f"Step {self.current[-1].step} is intact" if self.current else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save step {manifest.step} of {self.name}: {error}\n"
                f"{kept}. Free some space, or set train.keep_checkpoints; the same command then resumes."
            ) from error
        self.current += [stored for stored in self.ahead if stored.step < manifest.step] + [StoredDrafter.open(path)]
        self.ahead = [stored for stored in self.ahead if stored.step > manifest.step]
        self.superseded = [stored for stored in self.superseded if stored.folder != path]
        self.prune()

    def prune(self) -> None:
        last, recent = self.current[-1], self.current[-NUM_RESUMABLE:]
        is_finished = last.step == last.manifest.num_steps
        validated = [stored for stored in self.current if not is_interim(stored)]
        kept = [*validated[-(self.num_kept or 0) :], best_checkpoint(validated)] if validated else []
        kept += [] if is_finished else recent
        unwanted = [stored for stored in self.current if stored not in kept]
        self.current = [stored for stored in self.current if stored in kept]
        if validated:
            unwanted, self.superseded = unwanted + self.superseded, []
        for stored in unwanted:
            remove_folder(stored.folder)
        # A finished drafter can still be repaired from the checkpoint before its last.
        for stored in self.current[:-NUM_RESUMABLE]:
            remove_leftovers(stored.folder)
            if (stored.folder / RESUME).exists():
                remove_folder(stored.folder / RESUME)
        remove_leftovers(self.folder / self.name)

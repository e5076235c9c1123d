"""Writes an export's folder, or brings it up to date, without losing anything that a user has put there."""

import logging
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from specalign.drafters.formats.manifest import MANIFEST, ExportManifest, write_manifest
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.report.schema import read_report
from specalign.export import check
from specalign.export.card import CARD, render_card
from specalign.export.measured import with_measurements
from specalign.target.source import ModelSource
from specalign.utils.digests import checksum, digest
from specalign.utils.errors import UserError, require
from specalign.utils.files import remove_leftovers, staged_folder, write_text
from specalign.workspace.continuation import is_archived
from specalign.workspace.run import Run
from specalign.workspace.serve_command import merged_target_folder

log = logging.getLogger(__name__)


def export_checkpoint(run: Run, checkpoint: StoredDrafter, folder: Path) -> StoredDrafter:
    """Exports a checkpoint to `folder`. If its weights are there already, only the card and manifest are renewed."""
    checkpoint.warn_if_trained_for_another(run.source)
    remove_leftovers(folder.resolve().parent, folder.resolve().name)
    existing = StoredDrafter.open(folder)
    existing_files = existing.export.files if existing.export else []
    # An earlier export of this same checkpoint, whose measurements are kept if the report has none.
    earlier = existing.export if existing.manifest == checkpoint.manifest else None

    manifest = earlier or ExportManifest(draft_length=run.config.eval.chain_length)
    manifest = replace(manifest, exported_for=run.source.fingerprint)
    manifest = with_measurements(manifest, checkpoint.manifest, read_report(run.report_file))

    if earlier and _is_for_same_use(earlier, manifest) and _is_intact(run, folder, earlier):
        log.info("export: %s already holds %s step %d.", folder, checkpoint.name, checkpoint.step)
        exported = StoredDrafter(folder, checkpoint.manifest, manifest)
        if _is_card_edited(folder):
            log.warning("%s has been edited, so it is not brought up to date. Delete it for a new one.", folder / CARD)
            write_manifest(folder, checkpoint.manifest, manifest)
        else:
            _write_card_and_manifest(run, exported, folder)
        return exported

    _require_no_user_files(folder, existing_files)
    # The existing export may be all that is left of its checkpoint.
    holds_another_checkpoint = bool(existing_files) and not earlier and not is_archived(run.folder, existing.manifest)
    require(
        not holds_another_checkpoint or run.config.overwrite,
        f"{folder} holds another checkpoint than {checkpoint.folder}. Move it away, or give overwrite=true to "
        "replace it.",
    )

    with staged_folder(folder) as staging:
        manifest = _write_weights(checkpoint, run.source, manifest, staging)
        _check_weights(checkpoint, run.source, manifest, staging)
        manifest = replace(manifest, checksums=_checksums(staging, manifest.files))
        exported = StoredDrafter(folder, checkpoint.manifest, manifest)
        _write_card_and_manifest(run, exported, staging)
    log.info(
        "export: wrote %s step %d to %s. Its %s says how to serve it.", checkpoint.name, checkpoint.step, folder, CARD
    )
    return exported


def write_for_trial(run: Run, checkpoint: StoredDrafter, folder: Path) -> StoredDrafter:
    """Writes an export's weights into a new folder, with no card and no check, for an engine to be measured with."""
    folder.mkdir()
    manifest = ExportManifest(draft_length=run.config.eval.chain_length)
    return StoredDrafter(folder, checkpoint.manifest, _write_weights(checkpoint, run.source, manifest, folder))


def card_for_hub(exported: StoredDrafter, target: ModelSource, repository: str) -> bytes:
    """Returns the model card to push: one whose commands download the export, unless the user has edited the card."""
    if _is_card_edited(exported.folder):
        log.warning("The edited card is pushed as it is, so its commands may name local paths.")
        return (exported.folder / CARD).read_bytes()
    download_folder = repository.rpartition("/")[2]
    return render_card(exported, target, location=download_folder, repository=repository).encode()


def _is_for_same_use(earlier: ExportManifest, wanted: ExportManifest) -> bool:
    # Some layouts hold the draft length, or parts of the target.
    return earlier.draft_length == wanted.draft_length and earlier.exported_for == wanted.exported_for


def _is_intact(run: Run, folder: Path, manifest: ExportManifest) -> bool:
    """Returns whether the files are as they were written. A change may be the user's own, so it needs `overwrite`."""
    if not all((folder / file).exists() for file in manifest.files):
        return False
    if manifest.checksums:
        changed = [file for file, stored in manifest.checksums.items() if checksum(folder / file) != stored]
    elif run.config.overwrite:
        return False  # an export of an earlier release has no checksums, so damage inside a file cannot be ruled out
    else:
        changed = [file for file in manifest.files if not _is_readable(folder / file)]

    require(
        not changed or run.config.overwrite,
        f"{folder} is damaged or was edited: {', '.join(changed)} changed after the export. Give overwrite=true to "
        "write it again.",
    )
    return not changed


def _is_readable(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return True
    try:
        with safe_open(path, "pt"):
            return True
    except SafetensorError:
        return False


def _checksums(folder: Path, files: list[str]) -> dict[str, int]:
    """Leaves out the links to a target's shards, which may be a terabyte."""
    paths = {file: folder / file for file in files}
    return {file: checksum(path) for file, path in paths.items() if not path.is_symlink() and path.stat().st_nlink == 1}


def _require_no_user_files(folder: Path, exported_files: list[str]) -> None:
    """Refuses to replace a folder that holds an edited card, or any file that specalign did not write."""
    replaceable = {MANIFEST, *exported_files}
    if not _is_card_edited(folder):
        replaceable.add(CARD)
    user_files = [file for file in _list_files(folder) if file not in replaceable]
    require(not user_files, f"{folder} holds files that specalign did not write, such as {user_files[:3]}. Move them.")


def _write_weights(
    checkpoint: StoredDrafter, target: ModelSource, manifest: ExportManifest, staging: Path
) -> ExportManifest:
    """Writes the weights in every layout, and returns the manifest with those layouts and files."""
    method = get_method(checkpoint.method)
    method.export(checkpoint.folder, staging, target)
    layouts = method.write_layouts(staging, target, manifest.draft_length)

    manifest = replace(manifest, layouts=layouts, files=_list_files(staging))
    write_manifest(staging, checkpoint.manifest, manifest)  # the check reads it
    return manifest


def _check_weights(checkpoint: StoredDrafter, target: ModelSource, manifest: ExportManifest, staging: Path) -> None:
    """Checks that each layout that specalign can load drafts what the checkpoint drafts."""
    loadable_layouts = [staging / path for path in manifest.layouts if (staging / path / "config.json").exists()]
    try:
        check.check_in_new_process(target, checkpoint.folder, [staging, *loadable_layouts])
    except UserError as error:
        raise UserError(f"The export of {checkpoint.name} failed its check, and was not kept: {error}") from error


def _write_card_and_manifest(run: Run, exported: StoredDrafter, folder: Path) -> None:
    """Writes both into `folder`, which may be a staging folder. The card's commands name the final one."""
    merged = merged_target_folder(run)
    card = render_card(
        replace(exported, folder=folder),
        run.source,
        location=str(exported.folder.resolve()),
        merged=str(merged) if merged else None,
    )
    write_text(folder / CARD, card)

    assert exported.export is not None
    write_manifest(folder, exported.manifest, replace(exported.export, card=_card_digest(folder)))


def _is_card_edited(folder: Path) -> bool:
    if not (folder / CARD).exists():
        return False
    manifest = StoredDrafter.open(folder).export
    return manifest is None or _card_digest(folder) != manifest.card


def _card_digest(folder: Path) -> str:
    return digest((folder / CARD).read_bytes().hex())


def _list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

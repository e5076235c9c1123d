"""stage=export: a checkpoint of each drafter, checked and ready to serve."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from specalign.drafters.formats.manifest import MANIFEST, ExportManifest, write_manifest
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.export import check
from specalign.export.card import CARD, measured, render_card
from specalign.export.hub import push
from specalign.stages.evaluate import read_report
from specalign.training.checkpoints import best_checkpoint
from specalign.utils.errors import UserError, require
from specalign.utils.files import digest, staged_folder, write_text
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def export(run: Run, drafters: dict[str, list[StoredDrafter]]) -> None:
    settings = run.config.export
    require_one_if_needed(run, drafters)
    for name, checkpoints in drafters.items():
        with run.lock(f"export-{name}") as lock:
            require(lock.acquire(write=True), f"Another command is exporting {name}. Wait for it, or stop it.")
            exported = _export(run, _chosen(checkpoints, settings.step), run.exports_folder / name)
            if settings.push_to:
                push(exported, _card_for_hub(run, exported, settings.push_to), settings.push_to, settings.private)
    if run.config.track_exports:
        with run.tracker("export") as tracker:
            for name in drafters:
                tracker.log_folder(f"{run.folder.resolve().name}-{name}", run.exports_folder / name)


def require_one_if_needed(run: Run, names: Collection[str]) -> None:
    settings = run.config.export
    require(
        len(names) <= 1 or (settings.step is None and not settings.push_to),
        f"export.step and export.push_to are for one drafter. Give name= as one of: {', '.join(names)}.",
    )


def _chosen(checkpoints: list[StoredDrafter], step: int | None) -> StoredDrafter:
    by_step = {stored.step: stored for stored in checkpoints}
    require(step in (None, *by_step), f"{checkpoints[0].name} has no step {step}. It has: {list(by_step)}.")
    return best_checkpoint(checkpoints) if step is None else by_step[step]


def _export(run: Run, checkpoint: StoredDrafter, folder: Path) -> StoredDrafter:
    checkpoint.warn_if_trained_for_another(run.source)
    earlier = StoredDrafter.open(folder)
    same = earlier.export if earlier.manifest == checkpoint.manifest else None
    files = earlier.export.files if earlier.export else []
    details = same or ExportManifest(draft_length=run.config.eval.chain_length)
    details = replace(details, exported_for=run.source.fingerprint, **measured(read_report(run), checkpoint))
    is_edited = _is_card_edited(folder)
    # Some layouts hold the draft length, or parts of the target.
    is_current = same and (same.draft_length, same.exported_for) == (details.draft_length, details.exported_for)
    if is_current and all((folder / file).exists() for file in files):
        log.info("export: %s already holds %s step %d.", folder, checkpoint.name, checkpoint.step)
        exported = StoredDrafter(folder, checkpoint.manifest, details)
        if is_edited:
            log.warning("%s has been edited, so it is not brought up to date. Delete it for a new one.", folder / CARD)
            write_manifest(folder, exported.manifest, details)
        else:
            _describe(run, exported, folder)
        return exported
    ours = {MANIFEST, *files} | ({CARD} if not is_edited else set())
    foreign = [file for file in _files(folder) if file not in ours]
    require(not foreign, f"{folder} holds files that specalign did not write, such as {foreign[:3]}. Move them.")
    # The older export may be all that is left of its checkpoint.
    require(
        same or not files or run.config.overwrite,
        f"{folder} holds another checkpoint than {checkpoint.folder}. Move it away, or give overwrite=true to "
        "replace it.",
    )
    with staged_folder(folder) as staging:
        exported = StoredDrafter(folder, checkpoint.manifest, _write(run, checkpoint, details, staging))
        _describe(run, exported, staging)
    log.info(
        "export: wrote %s step %d to %s. Its %s says how to serve it.", checkpoint.name, checkpoint.step, folder, CARD
    )
    return exported


def _write(run: Run, checkpoint: StoredDrafter, details: ExportManifest, staging: Path) -> ExportManifest:
    method = get_method(checkpoint.method)
    method.export(checkpoint.folder, staging, run.source)
    layouts = method.write_layouts(staging, run.source, details.draft_length)
    details = replace(details, layouts=layouts, files=_files(staging))
    write_manifest(staging, checkpoint.manifest, details)
    readable = [staging / path for path in layouts if (staging / path / "config.json").exists()]
    try:
        check.check_in_new_process(run.source, checkpoint.folder, [staging, *readable])
    except UserError as error:
        raise UserError(f"The export of {checkpoint.name} failed its check, and was not kept: {error}") from error
    return details


def _describe(run: Run, exported: StoredDrafter, folder: Path) -> None:
    """Writes the card and the manifest into `folder`, which may not have its final name yet."""
    card = render_card(replace(exported, folder=folder), run.source, str(exported.folder.resolve()))
    write_text(folder / CARD, card)
    assert exported.export is not None
    write_manifest(folder, exported.manifest, replace(exported.export, card=_card_digest(folder)))


def _card_for_hub(run: Run, exported: StoredDrafter, repository: str) -> bytes:
    if _is_card_edited(exported.folder):
        log.warning("The edited card is pushed as it is, so its commands may name local paths.")
        return (exported.folder / CARD).read_bytes()
    return render_card(exported, run.source, repository.rpartition("/")[2], repository).encode()


def _is_card_edited(folder: Path) -> bool:
    if not (folder / CARD).exists():
        return False
    details = StoredDrafter.open(folder).export
    return details is None or _card_digest(folder) != details.card


def _card_digest(folder: Path) -> str:
    return digest((folder / CARD).read_bytes().hex())


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

"""Writes export/target/: an adapter merged into its base, which is the model that an engine serves."""

import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass

import torch

from specalign.engines.commands import MERGED_FOLDER
from specalign.target.derived import save_model
from specalign.target.weights import load_weights
from specalign.utils.errors import require
from specalign.utils.files import read_json, read_versioned, remove_leftovers, staged_folder, write_json
from specalign.utils.serialization import from_json
from specalign.workspace.run import Run
from specalign.workspace.serve_command import merged_target_folder

log = logging.getLogger(__name__)

_RECORD = "merged.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _MergeRecord:
    """Holds the contents of merged.json."""

    adapter: str  # the fingerprint of the adapter on its base
    dtype: str
    files: dict[str, int]  # the size of each other file, by its name


def check_merged_target(run: Run, drafter_names: Collection[str]) -> None:
    """Raises `UserError`, before any work, if the merged target is wanted and its folder cannot be written."""
    folder = merged_target_folder(run)
    if folder is None:
        return
    require(MERGED_FOLDER not in drafter_names, f"{folder} is for the merged target. Give the drafter another name.")
    if not folder.exists():
        return

    record = _read_record(run)
    own_files = {_RECORD, *record.files} if record else set()
    foreign = sorted(path.name for path in folder.iterdir() if path.name not in own_files)
    require(not foreign, f"{folder} is for the merged target, and holds other files, such as {foreign[:3]}. Move them.")
    require(
        record is None or record.adapter == run.source.fingerprint or run.config.overwrite,
        f"{folder} holds the merge of another adapter. Move it away, or give overwrite=true to replace it.",
    )


def export_merged_target(run: Run) -> None:
    """Merges in the dtype that the run computes in, so that the engine gets the very weights that were measured."""
    folder = merged_target_folder(run)
    if folder is None:
        return

    with run.lock(f"export-{MERGED_FOLDER}") as lock:
        lock.acquire(write=True, wait=True)
        if _is_current(run):
            log.info("export: %s already holds the merged target.", folder)
            return

        run.unload_target()
        model = load_weights(run.source, torch.device("cpu"), run.placement.dtype)
        remove_leftovers(folder.parent, folder.name)
        with staged_folder(folder) as staging:
            save_model(model, run.source, staging)
            # The sampling defaults are part of the target's output, and its stop tokens may have changed.
            generation = run.source.generation_config.to_diff_dict() | read_json(staging / "generation_config.json")
            write_json(staging / "generation_config.json", generation)

            files = {path.name: path.stat().st_size for path in staging.iterdir()}
            record = _MergeRecord(run.source.fingerprint, run.dtype, files)
            write_json(staging / _RECORD, {"format_version": _FORMAT_VERSION} | asdict(record))
    log.info("export: wrote the adapter, merged into its base in %s, to %s.", run.dtype, folder)


def _read_record(run: Run) -> _MergeRecord | None:
    path = run.exports_folder / MERGED_FOLDER / _RECORD
    return from_json(_MergeRecord, read_versioned(path, _FORMAT_VERSION), path) if path.exists() else None


def _is_current(run: Run) -> bool:
    record = _read_record(run)
    if record is None or (record.adapter, record.dtype) != (run.source.fingerprint, run.dtype):
        return False
    paths = {name: run.exports_folder / MERGED_FOLDER / name for name in record.files}
    return all(path.exists() and path.stat().st_size == record.files[name] for name, path in paths.items())

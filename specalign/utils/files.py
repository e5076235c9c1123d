"""Writes files and folders atomically, and reads JSON files back.

Output is staged under a hidden name beside its destination, and is renamed once it is complete. So a killed process
never leaves a partial file under the final name.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specalign.utils.errors import UserError, first_line, require

# Matches the names that `hidden_sibling` makes, and those of the temporary files that safetensors writes.
_STAGING_NAME = re.compile(r"\..+\.[0-9a-f]{8}|\.tmp\w{6}")


def hidden_sibling(path: Path) -> Path:
    """Returns an unused hidden name beside `path`, from which a rename to `path` is atomic. Creates their folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random_suffix = uuid.uuid4().hex[:8]
    return path.with_name(f".{path.name}.{random_suffix}")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a name to write to. That file replaces `path` only if the block finishes without an error."""
    staging = hidden_sibling(path)
    try:
        yield staging
        _sync_to_disk(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. It replaces `path` only if the block finishes without an error."""
    staging = hidden_sibling(path.resolve())
    staging.mkdir()
    try:
        yield staging
        replace_folder(path, finished=staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def replace_folder(path: Path, finished: Path) -> None:
    """Syncs the folder `finished` to disk and renames it to `path`. Any folder that was there is deleted."""
    path = path.resolve()
    for entry in finished.rglob("*"):
        # A link's data is on disk already, and may be read-only.
        if entry.is_file() and not entry.is_symlink() and entry.stat().st_nlink == 1:
            _sync_to_disk(entry)

    # A rename cannot overwrite a folder that has files, so the old one is moved aside first.
    previous = hidden_sibling(path)
    if path.exists():
        path.rename(previous)
    finished.rename(path)
    shutil.rmtree(previous, ignore_errors=True)


def move_file(source: Path, destination: Path) -> None:
    """Syncs a file to disk, and renames it within its file system."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    _sync_to_disk(source)
    source.replace(destination)


def remove_folder(path: Path) -> None:
    """Deletes a folder. It is renamed first, so that a killed process leaves `path` either whole or gone."""
    hidden = path.rename(hidden_sibling(path))
    shutil.rmtree(hidden)


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """Deletes the staged output that killed processes left in `folder`, or only that for `name` in it.

    The caller must be the only writer of those.
    """
    for path in folder.glob(".*"):
        if not _STAGING_NAME.fullmatch(path.name):
            continue
        if name is not None and path.stem != f".{name}":
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _sync_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with staged_file(path) as staging:
        # The text may quote a file name whose bytes are not valid UTF-8.
        staging.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically. NaN and infinity raise an error, since standard JSON cannot hold them."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    """Writes a safetensors file, and raises `OSError` if that fails. The caller does any staging."""
    # These are imported late so that the command line can start without torch.
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object, and raises `UserError` if it is missing or damaged."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file, or build it again.") from error

    require(isinstance(content, dict), f"{path} should hold a JSON object. Restore the file, or build it again.")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads a JSON file that specalign wrote, and raises `UserError` if its `format_version` is above `newest`."""
    content = read_json(path)

    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so specalign did not write it.")
    require(
        version <= newest,
        f"{path} has format version {version}, and this release reads up to {newest}. Upgrade specalign.",
    )
    return content

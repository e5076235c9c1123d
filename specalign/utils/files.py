"""Atomic writes, versioned JSON, content digests and the bundled files."""

import hashlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specalign.utils.errors import UserError, first_line, require


def bundled(name: str) -> Path:
    """`conf` or `data`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parent / name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specalign"


def is_glob(location: str) -> bool:
    return not set("*?[").isdisjoint(location)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def derive_seed(*parts: Any) -> int:
    return int(digest(parts), 16)


def hidden_sibling(path: Path) -> Path:
    """An unused name on the same file system, from which a rename is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path.resolve(), *path.resolve().parents) if place.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def remove_leftovers(folder: Path) -> None:
    """Deletes the hidden siblings that killed processes left in `folder`. The caller must be its only writer."""
    for path in folder.glob(".*"):
        if re.fullmatch(r"\..+\.[0-9a-f]{8}|\.tmp\w{6}", path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_folder(path: Path) -> None:
    """A kill leaves it whole or gone."""
    shutil.rmtree(path.rename(hidden_sibling(path)))


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a name to write to. That file takes the place of `path` only if the block finishes."""
    staging = hidden_sibling(path)
    try:
        yield staging
        _flush(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as staging:
        # A file's name may hold bytes that are no text.
        staging.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file, or build it again.") from error
    require(isinstance(value, dict), f"{path} should hold a JSON object. Restore the file, or build it again.")
    return value


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    value = read_json(path)
    version = value.get("format_version")
    require(isinstance(version, int), f"{path} has no format_version, so specalign did not write it.")
    require(
        value["format_version"] <= newest,
        f"{path} has format version {version}, and this release reads up to {newest}. Upgrade specalign.",
    )
    return value


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` only if the block finishes."""
    staging = hidden_sibling(path.resolve())
    staging.mkdir()
    try:
        yield staging
        replace_folder(path, staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def replace_folder(path: Path, finished: Path) -> None:
    path = path.resolve()
    for file in filter(Path.is_file, finished.rglob("*")):
        _flush(file)
    previous = hidden_sibling(path)
    if path.exists():
        path.rename(previous)
    finished.rename(path)
    shutil.rmtree(previous, ignore_errors=True)

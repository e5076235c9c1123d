"""Atomic writes, versioned JSON, content digests and the bundled files."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specalign.errors import UserError, require, summary


def bundled(name: str) -> Path:
    """`conf` or `data`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parent / name


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hidden_sibling(path: Path) -> Path:
    """An unused name on the same file system, from which a rename is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


def write_json(path: Path, value: Any) -> None:
    staging = hidden_sibling(path)
    try:
        with staging.open("w", encoding="utf-8") as file:
            file.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {summary(error)}. Restore the file, or build it again.") from error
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
    path = path.resolve()
    staging, previous = hidden_sibling(path), hidden_sibling(path)
    staging.mkdir()
    try:
        yield staging
        if path.exists():
            path.rename(previous)
        staging.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)

"""The checkpoints of a run: <folder>/<name>/step-<N>/."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specalign.drafters.base import DrafterModule
from specalign.drafters.registry import Method
from specalign.drafters.stored import MANIFEST, StoredDrafter, write_manifest
from specalign.files import staged_folder


def save_checkpoint(folder: Path, method: Method, module: DrafterModule, manifest: dict[str, Any]) -> Path:
    path = folder / manifest["name"] / f"step-{manifest['step']}"
    with staged_folder(path) as staging:
        method.save(module, staging)
        write_manifest(staging, manifest | {"method": method.name})
    return path


def find_checkpoints(folder: Path) -> dict[str, list[StoredDrafter]]:
    """Each drafter's checkpoints, oldest first."""
    found: dict[str, list[StoredDrafter]] = {}
    for path in sorted(folder.glob("*/step-*")):
        if not (path / MANIFEST).exists():
            logging.getLogger(__name__).warning("%s has no %s, and is passed over.", path, MANIFEST)
            continue
        # The folder's name counts, so a user can rename or copy a drafter.
        manifest = StoredDrafter.open(path).manifest | {"name": path.parent.name}
        found.setdefault(path.parent.name, []).append(StoredDrafter(path, manifest))
    return {name: sorted(checkpoints, key=lambda stored: stored.step) for name, checkpoints in found.items()}


def best_checkpoint(checkpoints: Sequence[StoredDrafter]) -> StoredDrafter:
    """By accepted length on the validation rows; the later one wins a tie."""
    return max(checkpoints, key=lambda stored: (stored.manifest["validation"]["accepted_length"], stored.step))

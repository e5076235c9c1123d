"""A drafter's folder, checkpoint or export, and the manifest in it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specalign.decoding.draft import Proposer
from specalign.drafters.registry import get_method
from specalign.errors import UserError
from specalign.files import read_versioned, write_json
from specalign.target.model import LanguageModel

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "specalign.json"
CHECKSUMS, RESUME = "checksums.json", "resume"  # in checkpoints only
LANGUAGE_MODEL_METHOD = "distill"  # reads a folder with no manifest: any causal model can draft


@dataclass(frozen=True)
class StoredDrafter:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "StoredDrafter":
        if (folder / MANIFEST).exists():
            return cls(folder, read_versioned(folder / MANIFEST, FORMAT_VERSION))
        return cls(folder, {"name": LANGUAGE_MODEL_METHOD, "method": LANGUAGE_MODEL_METHOD, "step": 0})

    @property
    def name(self) -> str:
        return self.manifest["name"]

    @property
    def method(self) -> str:
        return self.manifest["method"]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def load(self, target: LanguageModel) -> Proposer:
        try:
            proposer = get_method(self.method).load(self.folder, target)
        except KeyError as error:
            raise UserError(f"A JSON file in {self.folder} lacks the key {error}. Export the drafter again.") from error
        trained_for = self.manifest.get("target")
        if trained_for and trained_for["fingerprint"] != target.source.fingerprint:
            log.warning(
                "%s was trained for %s, and %s has other weights. Output stays exact, but it may be slower.",
                self.folder,
                trained_for["model"],
                target.source.name,
            )
        return proposer


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, manifest | {"format_version": FORMAT_VERSION})

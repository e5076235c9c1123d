"""Opens a drafter's folder and loads the drafter in it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specalign.decoding.proposer import Proposer
from specalign.drafters.formats.manifest import MANIFEST, CheckpointManifest, ExportManifest, read_manifest
from specalign.drafters.formats.portable import PortableWeights, as_served
from specalign.drafters.formats.published import PICKLES, weight_files
from specalign.drafters.method import DraftModelMethod, PortableMethod
from specalign.drafters.registry import get_method, method_names
from specalign.engines.registry import SupportByEngine
from specalign.target.hub import locate
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.digests import checksum, digest
from specalign.utils.errors import UserError, require
from specalign.utils.files import read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredDrafter:
    """Describes a drafter on disk: a checkpoint, an export, a published drafter or a plain language model."""

    folder: Path
    manifest: CheckpointManifest  # made up from the method's name, where the folder has none
    export: ExportManifest | None = None  # only in an export
    is_published: bool = False  # whether it is in the layout of another trainer

    @classmethod
    def open(cls, folder: Path) -> "StoredDrafter":
        """Reads the manifest. Without one, the folder holds a published drafter or a plain language model."""
        if (folder / MANIFEST).exists():
            manifest, export = read_manifest(folder)
            return cls(folder, manifest, export)

        config = _read_config(folder)
        methods = [get_method(name) for name in method_names()]
        for method in methods:
            if isinstance(method, PortableMethod) and method.recognises_published(folder, config):
                return cls(folder, _default_manifest(method.name), is_published=True)

        require(
            "speculators_model_type" not in config,
            f"{folder} holds a speculators drafter of the kind {config.get('speculators_model_type')}, which "
            "specalign does not run.",
        )
        draft_model_method = next(method for method in methods if isinstance(method, DraftModelMethod))
        return cls(folder, _default_manifest(draft_model_method.name))

    @classmethod
    def find(cls, location: str, revision: str | None = None) -> "StoredDrafter":
        """Opens a folder or a Hub id. Pickles are downloaded only for a published drafter that has no safetensors."""
        stored = cls.open(locate(location, revision))
        if stored.is_published and not any(stored.folder.glob("*.safetensors")):
            return cls.open(locate(location, revision, PICKLES))
        return stored

    @property
    def config(self) -> dict[str, Any]:
        return _read_config(self.folder)

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def method(self) -> str:
        return self.manifest.method

    @property
    def step(self) -> int:
        return self.manifest.step

    @cached_property
    def fingerprint(self) -> str:
        """Digests the drafter's config and weights."""
        paths = [*self.folder.glob("config.json"), *weight_files(self.folder)]
        return digest({path.name: checksum(path) for path in paths})

    def engine_support(self, target: ModelSource) -> SupportByEngine:
        """Says how each serving engine runs this drafter, or why it cannot."""
        return get_method(self.method).engine_support(self.config, target)

    def load(self, target: ModelRunner) -> Proposer:
        """Loads the drafter for decoding, and warns if it was trained for another target."""
        proposer = self.load_without_warning(target)
        self.warn_if_trained_for_another(target.source)
        return proposer

    def load_without_warning(self, target: ModelRunner) -> Proposer:
        """Loads the drafter for decoding, without comparing the target's fingerprint with the manifest."""
        if not self.is_published:
            with self._explain_missing_keys():
                return get_method(self.method).load_proposer(self.folder, target)

        interpretations = self.interpretations(target)
        if len(interpretations) > 1:
            log.warning(
                "The config in %s can be read in several ways. stage=import measures which is right.", self.folder
            )
        return self.load_interpretation(interpretations[0], target)

    def interpretations(self, target: ModelRunner) -> list[PortableWeights]:
        """Converts a published drafter to the portable layout, once for each way that its config can be read."""
        with self._explain_missing_keys():
            return self._portable_method.read_published(self.folder, self.config, target.head)

    def load_interpretation(self, weights: PortableWeights, target: ModelRunner) -> Proposer:
        """Builds a proposer from one result of `interpretations`."""
        config, tensors = weights
        return self._portable_method.make_proposer(as_served(config, tensors), self.folder, target)

    def warn_if_trained_for_another(self, target: ModelSource) -> None:
        """Logs a warning if the manifest names a target whose weights differ from this one's."""
        trained_for = self.manifest.target
        is_the_target = self.folder == target.folder  # an export may hold its target
        if trained_for and trained_for.fingerprint != target.fingerprint and not is_the_target:
            log.warning(
                "%s was trained for %s, and %s has other weights. Output stays exact, but it may be slower.",
                self.folder,
                trained_for.model,
                target.name,
            )

    @property
    def _portable_method(self) -> PortableMethod:
        method = get_method(self.method)
        assert isinstance(method, PortableMethod)  # no other kind of method recognises a published drafter
        return method

    @contextmanager
    def _explain_missing_keys(self) -> Iterator[None]:
        """Turns the `KeyError` from an incomplete config into an error for the user."""
        try:
            yield
        except KeyError as error:
            raise UserError(f"A JSON file in {self.folder} lacks the key {error}. Export the drafter again.") from error


def _default_manifest(method_name: str) -> CheckpointManifest:
    return CheckpointManifest(name=method_name, method=method_name, step=0)


def _read_config(folder: Path) -> dict[str, Any]:
    """Reads config.json. An adapter has none, and gets an empty config."""
    path = folder / "config.json"
    return read_json(path) if path.exists() else {}

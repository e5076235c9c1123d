"""Provides a command's draft model: `draft.model` as it is, or a smaller model derived from it or from the target."""

import atexit
import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from specalign.config.schema import Config, DraftSettings
from specalign.distributed.process_group import ProcessGroup
from specalign.target.derived import (
    DERIVED_FOLDER,
    choose_layers,
    derived_config,
    require_derivable,
    require_same_layers,
    write_derived,
)
from specalign.target.placement import stored_dtype
from specalign.target.sizes import device_bytes, weight_bytes
from specalign.target.source import ModelSource
from specalign.utils.digests import digest
from specalign.utils.errors import require
from specalign.utils.files import staged_folder
from specalign.utils.paths import free_bytes
from specalign.workspace.locking import output_lock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Derivation:
    """Says how a draft model is made from a larger model."""

    source: ModelSource
    layers: list[int] | None  # the layers that are kept; None keeps all
    quantise: bool


@dataclass(frozen=True)
class DraftModelSpec:
    """Describes the draft model that the config asks for, before any weights are read or written."""

    model: ModelSource | None  # if it is derived, this has only a config and a tokenizer
    derivation: Derivation | None = None

    @property
    def disk_bytes(self) -> float:
        """The size of the derived model in the run folder, or 0 if none is derived."""
        if self.model is None or self.derivation is None:
            return 0.0
        return weight_bytes(self.model, stored_dtype(self.derivation.source))

    def materialise(self, run_folder: Path, process_group: ProcessGroup) -> ModelSource | None:
        """Returns the draft model with its weights, deriving it first if the run lacks it. Every rank must call it."""
        derivation = self.derivation
        if derivation is None:
            return self.model

        name = digest([derivation.source.fingerprint, derivation.layers, derivation.quantise])
        folder = run_folder / DERIVED_FOLDER / name
        process_group.on_main(lambda: self._write_if_missing(derivation, folder, run_folder))
        return ModelSource.find(str(folder), trust_remote_code=derivation.source.trust_remote_code)

    def _write_if_missing(self, derivation: Derivation, folder: Path, run_folder: Path) -> None:
        source = derivation.source
        with output_lock(run_folder, f"draft-{folder.name}") as lock:
            lock.acquire(write=True, wait=True)
            if folder.exists():
                return

            source_bytes = weight_bytes(source, stored_dtype(source))
            host_bytes = device_bytes(torch.device("cpu"), 1)
            _require_room(source, "the host's memory", needed=source_bytes, available=host_bytes)
            _require_room(source, "disk", needed=self.disk_bytes, available=free_bytes(run_folder))

            log.info("Making a draft from %s (layers: %s), in %s.", source.name, derivation.layers or "all", folder)
            with staged_folder(folder) as staging:
                write_derived(source, derivation.layers, derivation.quantise, staging)


def specify_draft_model(config: Config, target: ModelSource) -> DraftModelSpec:
    """Finds `draft.model`, and checks that any derivation is possible."""
    settings = config.draft
    trust_remote_code = config.target.trust_remote_code

    given = None
    if settings.model:
        given = ModelSource.find(
            settings.model,
            settings.revision,
            trust_remote_code=trust_remote_code,
            with_weights=config.stage_spec.needs_weights,
        )
    if not (settings.is_derived and config.stage_spec.derives_draft):
        return DraftModelSpec(given)

    source = given or target
    derivation = Derivation(source, _kept_layers(settings, source), settings.quantise)
    require_derivable(source, derivation.layers)

    weightless = _weightless_model(derivation, trust_remote_code)
    require_same_layers(source, weightless, derivation.layers or ())
    return DraftModelSpec(weightless, derivation)


def _kept_layers(settings: DraftSettings, source: ModelSource) -> list[int] | None:
    if not settings.num_layers:
        return settings.layers
    depth = source.text_config.num_hidden_layers
    require(settings.num_layers <= depth, f"draft.num_layers is {settings.num_layers}, and {source.name} has {depth}.")
    return choose_layers(depth, settings.num_layers)


def _weightless_model(derivation: Derivation, trust_remote_code: bool) -> ModelSource:
    """Writes the derived model's config and tokenizer to a temporary folder, which is enough for checks and plans."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)

    source = derivation.source
    derived_config(source, source.config, derivation.layers, derivation.quantise).save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    return ModelSource(f"the draft made from {source.name}", folder, trust_remote_code=trust_remote_code)


def _require_room(source: ModelSource, resource: str, needed: float, available: float) -> None:
    require(
        needed < available,
        f"Making a draft from {source.name} needs {needed / 1e9:.1f} GB of {resource}, and there are "
        f"{available / 1e9:.1f} GB. Give a smaller model as draft.model.",
    )

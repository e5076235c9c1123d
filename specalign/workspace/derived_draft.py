"""The draft model that a command uses: draft.model as it is, or one made from it or from the target."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from specalign.target.derived import (
    DERIVED_FOLDER,
    choose_layers,
    derived_config,
    require_derivable,
    require_same_layers,
    write_derived,
)
from specalign.target.loading import stored_dtype
from specalign.target.sizes import device_bytes, weight_bytes
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.files import digest, free_bytes, staged_folder

if TYPE_CHECKING:
    from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class DraftRecipe:
    """Making one checks the settings, and reads no weights."""

    def __init__(self, run: "Run") -> None:
        self._run, settings, stage = run, run.config.draft, run.config.stage
        trusted, self._is_derived = run.config.target.trust_remote_code, settings.is_derived and stage != "download"
        given = (
            ModelSource.find(settings.model, settings.revision, trusted, stage != "plan") if settings.model else None
        )
        # The draft's config and tokenizer, and perhaps no more.
        self.outline = given
        if not self._is_derived:
            return
        self._source, self._layers = source, layers = given or run.source, settings.layers
        if count := settings.num_layers:
            depth = source.text_config.num_hidden_layers
            require(count <= depth, f"draft.num_layers is {count}, and {source.name} has {depth}.")
            self._layers = layers = choose_layers(depth, count)
        require_derivable(source, layers)
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
        derived_config(source, source.config, layers, settings.quantise).save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        self.outline = ModelSource(f"the draft made from {source.name}", folder, None, trusted)
        require_same_layers(source, self.outline, layers or ())

    @property
    def disk_bytes(self) -> float:
        return weight_bytes(self.outline, stored_dtype(self._source)) if self.outline and self._is_derived else 0.0

    def make(self) -> ModelSource | None:
        """Every rank calls it."""
        run, is_rounded = self._run, self._run.config.draft.quantise
        if not self._is_derived or run.config.stage == "plan":
            return self.outline
        source, layers = self._source, self._layers
        folder = run.folder / DERIVED_FOLDER / digest([source.fingerprint, layers, is_rounded])

        def write() -> None:
            with run.lock(f"draft-{folder.name}") as lock:
                lock.acquire(write=True, wait=True)
                if not folder.exists():
                    self._require_room()
                    log.info("Making a draft from %s (layers: %s), in %s.", source.name, layers or "all", folder)
                    with staged_folder(folder) as staging:
                        write_derived(source, layers, is_rounded, staging)

        run.process_group.on_main(write)
        return ModelSource.find(str(folder), trust_remote_code=source.trust_remote_code)

    def _require_room(self) -> None:
        source = self._source
        for what, needed, found in (
            ("the host's memory", weight_bytes(source, stored_dtype(source)), device_bytes(torch.device("cpu"), 1)),
            ("disk", self.disk_bytes, free_bytes(self._run.folder)),
        ):
            require(
                needed < found,
                f"Making a draft from {source.name} needs {needed / 1e9:.1f} GB of {what}, and there are "
                f"{found / 1e9:.1f} GB. Give a smaller model as draft.model.",
            )

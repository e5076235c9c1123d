"""The draft model that a command uses: draft.model as it is, or one made from it or from the target."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from specalign.errors import require
from specalign.files import digest, staged_folder
from specalign.target.derived import DERIVED_FOLDER, choose_layers, derived_config, require_derivable, write_derived
from specalign.target.source import ModelSource

if TYPE_CHECKING:
    from specalign.stages.run import Run

log = logging.getLogger(__name__)


def find_draft(run: "Run") -> ModelSource | None:
    config, settings, trusted = run.config, run.config.draft, run.config.target.trust_remote_code
    given = (
        ModelSource.find(settings.model, settings.revision, trusted, config.stage != "plan") if settings.model else None
    )
    if not settings.is_derived or config.stage == "download":
        return given
    source, layers = given or run.source, settings.layers
    if settings.num_layers:
        depth = source.text_config.num_hidden_layers
        require(
            settings.num_layers <= depth, f"draft.num_layers is {settings.num_layers}, and {source.name} has {depth}."
        )
        layers = choose_layers(depth, settings.num_layers)
    require_derivable(source, layers)
    if config.stage == "plan":
        # A plan needs no weights, and writes nothing into the run.
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
        derived_config(source, source.config, layers, settings.quantise).save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        return ModelSource(f"the draft made from {source.name}", folder, None, trusted)
    folder = run.folder / DERIVED_FOLDER / digest([source.fingerprint, layers, settings.quantise])

    def make() -> None:
        with run.lock(f"draft-{folder.name}") as lock:
            lock.acquire(write=True, wait=True)
            if not folder.exists():
                log.info("Making a draft from %s (layers: %s), in %s.", source.name, layers or "all", folder)
                with staged_folder(folder) as staging:
                    write_derived(source, layers, settings.quantise, staging)

    run.world.on_main(make)
    return ModelSource.find(str(folder), trust_remote_code=trusted)

"""Finds the target of `SpeculativeDecoder.from_pretrained`, whose first argument may be a drafter that names one."""

import logging
from collections.abc import Sequence

from specalign.drafters.drafter_set import NameOrPath
from specalign.drafters.formats.manifest import MANIFEST, read_manifest
from specalign.target.hub import locate
from specalign.target.source import TOKENIZER_FILES, ModelSource
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

Drafters = NameOrPath | Sequence[NameOrPath] | None


def find_target(
    name: str, drafter: Drafters, revision: str | None, trust_remote_code: bool
) -> tuple[ModelSource, Drafters]:
    """Returns the target and the drafters to load."""
    folder = locate(name, revision, with_weights=False)
    trained_for = read_manifest(folder)[0].target if (folder / MANIFEST).exists() else None
    if trained_for is None:
        return ModelSource.find(name, revision, trust_remote_code), drafter

    # A distilled draft model is a language model too, and may be meant as one.
    if any((folder / file).exists() for file in (*TOKENIZER_FILES, "adapter_config.json")):
        if drafter is None:
            log.warning(
                "%s is loaded as the target, with no drafter. To draft with it, give %s first.", name, trained_for.model
            )
        return ModelSource.find(name, revision, trust_remote_code), drafter

    require(drafter is None, f"{name} is a drafter. Give it alone, or give its target {trained_for.model} first.")
    try:
        source = ModelSource.find(trained_for.model, trained_for.revision, trust_remote_code)
    except UserError as error:
        raise UserError(
            f"{name} is a drafter whose target cannot be loaded: {error}\nGive the target first."
        ) from error
    return source, locate(name, revision)

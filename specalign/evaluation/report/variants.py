"""Compares the drafters of one method by the settings in which they differ, as after a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specalign.data.recipe import changed_inputs, setting_in
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.report.choice import best_first
from specalign.evaluation.results import Result, results_for


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Gives a drafter's distinguishing settings, and the figures of its best checkpoint."""

    name: str
    method: str
    step: int
    settings: dict[str, Any]  # by the keys of its recipe
    validation_accepted_length: float  # choose by this one
    accepted_length: float  # of the chain at which all checkpoints are compared
    draft_shape: str  # the one chosen on the validation prompts, or that chain
    speedup: float | None


def compare_variants(
    checkpoints: Sequence[CheckpointManifest], results: Sequence[Result], validation_results: Sequence[Result]
) -> list[Variant]:
    """Returns the drafters of each method that has several, the best on the validation rows first."""
    by_quality = sorted(checkpoints, key=lambda manifest: manifest.selection_key)
    best_by_name = {manifest.name: manifest for manifest in by_quality if manifest.corpus}

    variants = []
    for method in sorted({manifest.method for manifest in best_by_name.values()}):
        group = [manifest for manifest in best_by_name.values() if manifest.method == method]
        changes = [change for other in group for change in changed_inputs(group[0].recipe, other.recipe)]
        if keys := sorted({change.key for change in changes}):
            group.sort(key=lambda manifest: manifest.selection_key, reverse=True)
            variants += [_variant(manifest, keys, results, validation_results) for manifest in group]
    return variants


def _variant(
    manifest: CheckpointManifest, keys: list[str], results: Sequence[Result], validation_results: Sequence[Result]
) -> Variant:
    chain = next(result for result in results if result.is_same_drafter(manifest))
    timed = best_first(validation_results, manifest)
    chosen = results_for(timed[0], results)[0] if timed else chain
    return Variant(
        name=manifest.name,
        method=manifest.method,
        step=manifest.step,
        settings={key: setting_in(manifest.recipe, key) for key in keys},
        validation_accepted_length=manifest.selection_key[0],
        accepted_length=chain.accepted_length,
        draft_shape=chosen.draft_shape,
        speedup=chosen.speedup,
    )

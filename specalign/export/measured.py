"""Copies one checkpoint's figures from the report into its export's manifest, since a later report may lack them."""

from dataclasses import dataclass, replace
from typing import Any

from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import CheckpointManifest, ExportManifest
from specalign.drafters.registry import get_method
from specalign.evaluation.report.choice import best_first
from specalign.evaluation.report.schema import Report
from specalign.evaluation.results import Result, fastest_first
from specalign.target.placement import COMPRESSED, PARTLY_COMPRESSED

_OMITTED_FIELDS = ("per_prompt", "differences", "by_category")  # they describe the user's prompts


@dataclass(frozen=True, kw_only=True)
class Measured:
    """A checkpoint's results and their conditions, as the key `measured` of an export's manifest stores them."""

    hardware: dict[str, Any]
    dtype: str
    max_new_tokens: int
    results: list[Result]
    is_compressed: bool = False  # whether specalign's decoder compressed the drafter
    adaptive_shape: str | None = None  # the best on the validation rows, if any was timed

    def to_json(self) -> dict[str, Any]:
        results = [
            {key: value for key, value in result.to_json().items() if key not in _OMITTED_FIELDS}
            for result in self.results
        ]
        return vars(self) | {"results": results}


def with_measurements(export: ExportManifest, checkpoint: CheckpointManifest, report: Report | None) -> ExportManifest:
    """Adds the checkpoint's results and fastest shapes. If the report did not measure it, nothing changes."""
    if report is None or checkpoint not in report.checkpoints:
        return export

    preferred = [DraftShape.parse(result.draft_shape) for result in best_first(report.validation_results, checkpoint)]
    has_compression = report.kernel_path.get("drafters", "").startswith((COMPRESSED, PARTLY_COMPRESSED))
    measured = Measured(
        hardware=report.hardware,
        dtype=report.dtype,
        max_new_tokens=report.settings["max_new_tokens"],
        results=[result for result in report.results if result.is_same_drafter(checkpoint)],
        is_compressed=has_compression and get_method(checkpoint.method).compression_unsupported_reason is None,
        adaptive_shape=next((str(shape) for shape in preferred if shape.is_adaptive), None),
    )
    export = replace(export, measured=measured.to_json())

    timed = fastest_first([result for result in report.validation_results if result.is_same_drafter(checkpoint)])
    if not timed:
        return export

    # Engines draft only fixed shapes, and most of them only chains.
    shapes = [DraftShape.parse(result.draft_shape) for result in timed]
    fixed_shapes = [shape for shape in shapes if shape.has_constant_size]
    fastest_chain = next(shape for shape in fixed_shapes if not shape.is_tree)
    return replace(export, draft_shape=str(fixed_shapes[0]), draft_length=fastest_chain.depth)

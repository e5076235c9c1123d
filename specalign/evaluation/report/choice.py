"""Chooses among the drafters and shapes that were timed on the validation prompts."""

from collections.abc import Sequence

from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.results import Result, fastest_first

# With lookup, a drafter's accepted length must be this many times that of lookup alone.
_MIN_GAIN_OVER_LOOKUP = 1.03
# A drafter's fixed shape must be this many times as fast as its adaptive one. A few prompts cannot resolve less, and
# the adaptive policy also holds up on text that is unlike them.
_MIN_GAIN_OVER_ADAPTIVE = 1.05


def best_first(validation_results: Sequence[Result], checkpoint: CheckpointManifest | None = None) -> list[Result]:
    """Ranks the results that may be chosen, of every drafter or of one checkpoint.

    They are fastest first, except that a fixed shape which barely beats its adaptive one is passed over.
    """
    drafted = [result for result in validation_results if not result.is_plain]
    eligible = [result for result in drafted if not _owes_its_gain_to_lookup(result, drafted)]
    ranked = fastest_first([result for result in eligible if checkpoint is None or result.is_same_drafter(checkpoint)])
    return [result for result in ranked if not _barely_beats_its_adaptive_shape(result, ranked)]


def _owes_its_gain_to_lookup(result: Result, others: Sequence[Result]) -> bool:
    """Says whether a drafter adds nothing to lookup. Only the noise of the timings could then rank it above lookup."""
    if result.method == "lookup" or not DraftShape.parse(result.draft_shape).adds_lookup:
        return False
    return any(
        result.accepted_length < _MIN_GAIN_OVER_LOOKUP * other.accepted_length
        for other in others
        if other.method == "lookup" and _is_adaptive(other)
    )


def _barely_beats_its_adaptive_shape(result: Result, others: Sequence[Result]) -> bool:
    """Says whether a fixed shape is at most a little faster than an adaptive one that beats plain decoding too."""
    if _is_adaptive(result):
        return False
    speedup_to_match = max(1.0, (result.speedup or 0.0) / _MIN_GAIN_OVER_ADAPTIVE)
    return any(
        (other.speedup or 0.0) > speedup_to_match
        for other in others
        if other.is_same_drafter(result) and _is_adaptive(other)
    )


def _is_adaptive(result: Result) -> bool:
    return DraftShape.parse(result.draft_shape).is_adaptive

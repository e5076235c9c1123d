"""Chooses the drafter and draft shape that a report recommends, and the one that it audits."""

from collections.abc import Sequence

from specalign.decoding.shapes import DraftShape
from specalign.evaluation.report.schema import Recommendation
from specalign.evaluation.results import DrafterWithShape, Result, fastest_first, preferred_shape, results_for

# With lookup, a drafter's accepted length must be this many times that of lookup alone.
_MIN_GAIN_OVER_LOOKUP = 1.03


def recommend(validation_results: Sequence[Result], results: Sequence[Result]) -> Recommendation | None:
    """Picks the fastest drafter on the validation prompts, and its shape. Returns None if none was timed there.

    The evaluation prompts play no part in the choice. They only show whether its speedup holds.
    """
    drafted = [result for result in validation_results if not result.is_plain]
    ranked = fastest_first([result for result in drafted if not _owes_its_gain_to_lookup(result, drafted)])
    if not ranked:
        return None

    # A speedup that was measured in the serving engine takes precedence.
    compared, *in_engine = results_for(preferred_shape(ranked), results)
    measured = next((result for result in in_engine if result.speedup), compared)
    return Recommendation(
        name=measured.name,
        method=measured.method,
        step=measured.step,
        draft_shape=measured.draft_shape,
        backend=measured.backend,
        speedup=measured.speedup,
        speedup_interval=measured.speedup_interval,
        verdict=measured.verdict,
        deploy=measured.verdict == "faster",
    )


def _owes_its_gain_to_lookup(result: Result, others: Sequence[Result]) -> bool:
    """Says whether a drafter adds nothing to lookup. Only the noise of the timings could then rank it above lookup."""
    if result.method == "lookup" or not DraftShape.parse(result.draft_shape).adds_lookup:
        return False
    return any(
        result.accepted_length < _MIN_GAIN_OVER_LOOKUP * other.accepted_length
        for other in others
        if other.method == "lookup" and DraftShape.parse(other.draft_shape).is_adaptive
    )


def most_promising(recommendation: Recommendation | None, results: Sequence[Result]) -> DrafterWithShape:
    """Returns the recommended drafter or, without one, the checkpoint with the highest accepted length.

    Prompt lookup, which has no step, is returned only if there is no checkpoint.
    """
    if recommendation:
        return recommendation
    drafted = [result for result in results if not result.is_plain and result.backend == results[0].backend]
    return max(drafted, key=lambda result: (result.step is not None, result.accepted_length))

"""Chooses the drafter and draft shape that a report recommends, and the one that it audits."""

from collections.abc import Sequence

from specalign.evaluation.report.choice import best_first
from specalign.evaluation.report.schema import Recommendation
from specalign.evaluation.results import DrafterWithShape, Result, results_for


def recommend(validation_results: Sequence[Result], results: Sequence[Result]) -> Recommendation | None:
    """Picks the best drafter and shape on the validation prompts, or None if none was timed there.

    The evaluation prompts play no part in the choice. They only show whether its speedup holds.
    """
    ranked = best_first(validation_results)
    if not ranked:
        return None

    # A speedup that was measured in the serving engine takes precedence.
    compared, *in_engine = results_for(ranked[0], results)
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


def most_promising(recommendation: Recommendation | None, results: Sequence[Result]) -> DrafterWithShape:
    """Returns the recommended drafter or, without one, the checkpoint with the highest accepted length.

    Prompt lookup, which has no step, is returned only if there is no checkpoint.
    """
    if recommendation:
        return recommendation
    drafted = [result for result in results if not result.is_plain and result.backend == results[0].backend]
    return max(drafted, key=lambda result: (result.step is not None, result.accepted_length))

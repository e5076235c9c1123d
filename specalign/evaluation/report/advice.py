"""Derives from a report's figures what to try next."""

from collections.abc import Sequence

from specalign.data.splits import TRAIN
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.report.schema import Advice, Report
from specalign.evaluation.results import Result, fastest_first

_CLEAR_CHANGE = 1.02  # two checkpoints differ if their accepted lengths have more than this ratio
_LITTLE_DATA = 1_000_000  # answer tokens to train on
_COSTLY_ROUND = 1.5  # the time of a round, in plain decoding steps
_LOW_ACCEPTED_LENGTH = 1.5
_CLEAR_FALL = 0.9  # accepted length beyond the trained length, over that within it
_MIN_ROUNDS = 20  # on each side of the trained length, to compare the two


def advise(report: Report) -> list[Advice]:
    """Returns the advice on each trained drafter, and then that on the whole run, with no repeats."""
    advice = []
    for name in dict.fromkeys(manifest.name for manifest in report.checkpoints):
        checkpoints = [manifest for manifest in report.checkpoints if manifest.name == name]
        best = max(checkpoints, key=lambda manifest: manifest.selection_key)
        results = [result for result in report.compared_results if result.is_same_drafter(best)]

        advice.append(_on_training_curve(checkpoints, best))
        advice.append(_on_missing_speedup(results))
        advice.append(_on_trained_length(results[0]))

    advice.append(_on_corpus_size(report))
    advice.append(_on_unclear_speedup(report))
    return [piece for piece in dict.fromkeys(advice) if piece]


def _validated_length(manifest: CheckpointManifest) -> float:
    assert manifest.validation is not None  # a report holds only validated checkpoints
    return manifest.validation.accepted_length


def _on_training_curve(checkpoints: Sequence[CheckpointManifest], best: CheckpointManifest) -> Advice | None:
    """Notices a drafter that was still improving at its last checkpoint, or that had overfitted."""
    if len(checkpoints) < 2:
        return None
    previous = _validated_length(checkpoints[-2])
    last = _validated_length(checkpoints[-1])
    peak = _validated_length(best)

    if last > _CLEAR_CHANGE * previous and best is checkpoints[-1]:
        return Advice(
            "more_data",
            f"{best.name} was still improving at its last checkpoint, from {previous:.2f} to {last:.2f} on the "
            "validation rows. More data or more steps should help.",
        )
    if peak > _CLEAR_CHANGE * last:
        return Advice(
            "more_data",
            f"{best.name} peaked at step {best.step} ({peak:.2f} on the validation rows) and fell to {last:.2f}. It "
            "needs more data, not more epochs.",
        )
    return None


def _on_missing_speedup(results: Sequence[Result]) -> Advice | None:
    """Explains why a checkpoint is faster at none of its shapes: its rounds cost too much, or give too little."""
    timed = fastest_first(results)
    if not timed or any(result.verdict == "faster" for result in timed):
        return None
    fastest = timed[0]
    if not fastest.speedup:
        return None

    subject = f"{fastest.label} as {fastest.draft_shape}"
    length = fastest.accepted_length
    round_cost = length / fastest.speedup
    if round_cost >= _COSTLY_ROUND:
        return Advice(
            "costly_draft",
            f"The draft costs too much: a round of {subject} takes as long as {round_cost:.1f} plain tokens, and gives "
            f"{length:.1f}. Try auto or a shorter chain in eval.shapes, or a smaller drafter.",
        )
    if length < _LOW_ACCEPTED_LENGTH:
        return Advice(
            "low_acceptance",
            f"Too few drafts are accepted: a round of {subject} gives {length:.2f} tokens, for the time of "
            f"{round_cost:.2f}. Train it on more prompts that resemble these.",
        )
    return None


def _on_trained_length(result: Result) -> Advice | None:
    """Warns if some sequences grew longer than the drafter's longest training example."""
    split = result.by_trained_length
    if not split or not split.beyond:
        return None
    within = split.within
    beyond = split.beyond

    limit = f"the longest training row ({split.length} tokens)"
    finding = f"Some answers ran beyond {limit}. Acceptance may fall there, and at longer contexts."
    if within:
        has_enough_rounds = min(within.num_rounds, beyond.num_rounds) >= _MIN_ROUNDS
        if has_enough_rounds and beyond.accepted_length < _CLEAR_FALL * within.accepted_length:
            finding = (
                f"The accepted length of {result.label} falls from {within.accepted_length:.2f} to "
                f"{beyond.accepted_length:.2f} beyond {limit}."
            )
    remedy = "For longer rows, raise generate.max_new_tokens and train.max_length."
    return Advice("beyond_trained_length", f"{finding} {remedy}")


def _on_corpus_size(report: Report) -> Advice | None:
    has_trained_drafter = any(result.step for result in report.compared_results)
    num_tokens = report.data.splits[TRAIN].answer_tokens if report.data else 0
    # A drafter may have trained on a part of the corpus.
    num_tokens = max((manifest.data_tokens or num_tokens for manifest in report.checkpoints), default=0)
    if not has_trained_drafter or not 0 < num_tokens < _LITTLE_DATA:
        return None
    return Advice(
        "more_data",
        f"The drafters learnt from {num_tokens:,} answer tokens, and published ones learn from hundreds of "
        "millions. More prompts (data.path) and longer answers (generate.max_new_tokens) should raise acceptance.",
    )


def _on_unclear_speedup(report: Report) -> Advice | None:
    choice = report.recommendation
    if choice is None or choice.verdict != "unclear" or (choice.speedup or 0) <= 1:
        return None
    return Advice(
        "more_prompts",
        f"{choice.label} may be faster, but the interval includes 1. Raise eval.max_rows, on an idle machine.",
    )

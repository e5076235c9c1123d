"""Puts a report into sentences, which the terminal and the web page share."""

from collections.abc import Sequence
from itertools import groupby

from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.evaluation.audit import Audit
from specalign.evaluation.report.formatting import decoder_name, with_interval
from specalign.evaluation.report.schema import Report
from specalign.evaluation.results import Result, SweepResult, results_for

_MIN_POWER = 0.5  # a sampling test with less is called weak

# An engine should reach this share of our decoder's acceptance rate. Rounding and differing answers cost it less.
_MIN_ENGINE_ACCEPTANCE_SHARE = 0.8


def headline(report: Report) -> str:
    """Returns the verdict in a few words."""
    choice = report.recommendation
    if not report.audit.passed:
        return "Do not deploy: the audit failed"
    if choice is None:
        return "No recommendation"
    if choice.deploy:
        return f"Deploy {choice.label} as {choice.draft_shape}"
    return "Keep plain decoding"


def decision(report: Report) -> str:
    """Returns the reason for the headline."""
    if not report.audit.passed:
        return _audit_failure(report)
    if report.untimed_because:
        return (
            f"Nothing was timed, because {report.untimed_because}. Acceptance alone does not show that a drafter is "
            "faster."
        )

    choice = report.recommendation
    if choice is None:
        return "Choosing needs timed validation rows, from a corpus (stage=generate), and a drafter that can be served."

    speed = f"{with_interval(choice, 'speedup')} times plain speed in {decoder_name(choice.backend)}"
    if choice.deploy:
        reason = f"It ran at {speed}. It was chosen on the validation rows, and measured on other prompts."
        return f"{reason} {_load_sentence(report)}".strip()
    outcome = "slower than" if choice.verdict == "slower" else "not clearly faster than"
    return (
        f"The best drafter on the validation rows is {outcome} plain: {choice.label} as {choice.draft_shape}, at "
        f"{speed}."
    )


def _audit_failure(report: Report) -> str:
    audit = report.audit
    sentences = [f"The output of {audit.label} was not the target's."]
    if audit.greedy.passed:
        sentences.append(f"A correct decoder fails the sampling test once in {1 / audit.sampling.level:,.0f} seeds.")
    sentences.append(f"Evaluate again with another seed, and then with {' '.join(simpler_settings(report))}.")
    return " ".join(sentences)


def simpler_settings(report: Report) -> list[str]:
    """Returns the settings with which to repeat a failed audit, to find which part is at fault."""
    if report.backend == OWN_DECODER:
        return ["target.layer_kernel=stock", "target.linear_kernel=stock"]
    return ["target.engine=transformers"]


def condition_lines(report: Report) -> list[str]:
    """Describes the prompts, the hardware and the kernels that the results were measured with."""
    plain = report.results[0]
    hardware = report.hardware
    titles = {"linear": "linear layers", "layers": "decoder layers"}
    kernels = "; ".join(f"{titles.get(key, key)}: {path}" for key, path in report.kernel_path.items())
    # An engine has its own threads.
    threads = f" {hardware['threads']} threads," if report.backend == OWN_DECODER else ""
    return [
        f"In {decoder_name(report.backend)}: {plain.num_prompts} prompts of {plain.dataset}, temperature "
        f"{plain.temperature:g}, batch size 1; [95% interval]",
        f"{hardware['device']},{threads} {report.dtype}; {kernels}",
    ]


def audit_lines(audit: Audit) -> list[str]:
    """Describes the outcome of the greedy test, and then that of the sampling test."""
    greedy = audit.greedy
    lines = [
        f"Greedy: {greedy.num_equal} of {greedy.num_answers} answers ({greedy.num_tokens} tokens) of "
        f"{audit.label} equal those of {audit.reference}."
    ]
    for difference in greedy.differences:
        if difference.is_near_tie:
            cause = "a near-tie, which rounding can flip"
        else:
            cause = f"A FAULT, since gaps of up to {difference.largest_gap:.2g} are beyond rounding"
        lines.append(
            f"Answer {difference.prompt + 1} first differs at token {difference.position + 1}, with a logit gap of "
            f"{difference.logit_gap:.2g}: {cause}."
        )

    sampling = audit.sampling
    fit = "fit" if sampling.passed else "DO NOT FIT"
    lines.append(
        f"Sampling: {sampling.num_tokens} tokens at temperature {sampling.temperature:g} {fit} its "
        f"distribution (p = {sampling.p_value:.2g}; the test fails below {sampling.level:g}). Its estimated "
        f"power against {sampling.power_against} is {sampling.power:.0%}."
    )
    if sampling.num_excluded:
        lines.append(f"{sampling.num_excluded} of those tokens lie outside what top-k and top-p allow.")
    if sampling.power < _MIN_POWER:
        lines.append("That is a weak test. Raise eval.audit_tokens.")
    return lines


def result_notes(results: Sequence[Result]) -> list[str]:
    """Returns the notes under the table of results, the first of which is plain decoding's."""
    notes = _gain_notes(results)
    notes += _exactness_notes(results)
    notes += _looping_notes(results)
    notes += _calibration_notes(results)
    if any(result.estimated_speedup for result in results):
        notes.append("~ marks an estimate: that checkpoint's acceptance was replayed, and its speed was not timed.")
    return notes


def _gain_notes(results: Sequence[Result]) -> list[str]:
    return [
        f"{result.label} changes its start's accepted length by "
        f"{with_interval(result, 'accepted_length_gain', '+.2f')}."
        for result in results
        if result.accepted_length_gain is not None
    ]


def _exactness_notes(results: Sequence[Result]) -> list[str]:
    notes = []
    for result in results:
        if result.matches_plain is None or result.matches_plain == 1:
            continue
        finding = f"{result.label} differs from plain decoding on {1 - result.matches_plain:.0%} of the answers"
        if result.differences:
            finding += f", at logit gaps of up to {max(found.logit_gap for found in result.differences):.2g}"
        notes.append(f"{finding}. Rounding flips near-ties, above all in 16 bits; a large gap is a fault.")

    were_compared = bool(results[0].matches_plain)
    if were_compared and not notes:
        notes.append("Every decoded answer equals plain decoding's, token for token.")
    return notes


def _looping_notes(results: Sequence[Result]) -> list[str]:
    with_loops = [result for result in results if not result.is_plain and result.looping_share]
    if not with_loops:
        return []

    best = max(with_loops, key=lambda result: result.accepted_length)
    note = f"{best.looping_share:.0%} of the answers repeat themselves, which flatters a drafter."
    if length := best.accepted_length_without_loops:
        note += f" On the others, {best.label} as {best.draft_shape} has accepted length {length:.2f}."
    return [note]


def _calibration_notes(results: Sequence[Result]) -> list[str]:
    """Returns one note for each drafter that gives confidences, about its last result that has them."""
    note_by_name = {}
    for result in results:
        if errors := result.calibration_error_by_position:
            note = f"The confidence of {result.label} has a calibration error of up to {max(errors):.1%}."
            note_by_name[result.name] = note
    return list(note_by_name.values())


def engine_notes(report: Report) -> list[str]:
    """Returns the notes on the serving engine's results or, if there are none, on how to get them."""
    if report.backend != OWN_DECODER:
        return _started_engine_notes(report)

    last = report.results[-1]
    if last.backend == OWN_DECODER:
        if engine := ENGINES.get(report.serve):
            return [f"These speeds are not {engine.title}'s. To measure there, give eval.server.url."]
        return []

    in_specalign, in_engine = results_for(last, report.results)
    title = decoder_name(in_engine.backend)
    notes = []
    if in_engine.speedup is None:
        notes.append(f"For a speedup in {title}, also give eval.server.plain_url: the same target with no drafter.")

    if in_engine.matches_specalign is not None:
        shares = f"{in_engine.matches_specalign:.0%} equal specalign's"
        if in_engine.matches_plain is not None:
            shares += f", and {in_engine.matches_plain:.0%} its own plain ones"
        notes.append(
            f"Of {title}'s {in_engine.num_prompts} answers, {shares}. Engines round in their own ways; a share near "
            "zero suggests another target."
        )

    min_acceptance_rate = _MIN_ENGINE_ACCEPTANCE_SHARE * (in_specalign.acceptance_rate or 0)
    if (in_engine.acceptance_rate or 0) < min_acceptance_rate:
        notes.append(
            f"{title} accepts clearly less than specalign's decoder. Check that it serves this export with the card's "
            "settings. Above temperature 0 some loss is expected, since engines draft greedily."
        )
    return notes


def _started_engine_notes(report: Report) -> list[str]:
    if not report.is_timed:
        return []
    return [
        "The servers ran one after another, so the intervals leave out any drift of the machine between them.",
        "Under load, the batch size is the number of requests in flight, and the speed includes the prefills.",
    ]


def _load_sentence(report: Report) -> str:
    """Says up to which load the recommended drafter and shape pay, or nothing if the load was not swept."""
    choice = report.recommendation
    swept = [
        result
        for result in report.sweep_results
        if choice and result.is_same_drafter(choice) and result.draft_shape == choice.draft_shape
    ]
    return " ".join(sweep_findings(swept)) if report.backend != OWN_DECODER else ""


def sweep_findings(results: Sequence[SweepResult]) -> list[str]:
    """Says, for each drafter, shape and context length, at which batch size speculation stops being faster."""

    def shape_and_context(result: SweepResult) -> tuple[str, str, int]:
        return result.name, result.draft_shape, result.context_length or 0

    drafted = sorted((result for result in results if not result.is_plain), key=shape_and_context)
    return [_sweep_finding(list(group)) for _, group in groupby(drafted, key=shape_and_context)]


def _sweep_finding(results: Sequence[SweepResult]) -> str:
    """Describes the results of one shape and context length, which come in order of batch size."""
    first = results[0]
    subject = f"{first.label} as {first.draft_shape}"
    if first.context_length:
        subject += f", with prompts of {first.context_length} tokens,"

    largest_faster_size = max((result.batch_size for result in results if result.verdict == "faster"), default=0)
    next_larger = next((result for result in results if result.batch_size > largest_faster_size), None)
    if next_larger is None:
        return f"{subject} still pays at batch size {largest_faster_size}, the largest tried."

    change = "stops paying" if largest_faster_size else "does not pay even"
    outcome = "slower than plain decoding" if next_larger.verdict == "slower" else "not clearly faster"
    return f"{subject} {change} at batch size {next_larger.batch_size}, where it is {outcome}."

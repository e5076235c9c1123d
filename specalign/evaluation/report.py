"""report.json: its recommendation, and how it is printed."""

from collections.abc import Iterator, Sequence
from typing import Any

from specalign.serving.engines import ENGINES, OWN

FORMAT_VERSION = 1

Result = dict[str, Any]
_IDENTITY = ("name", "method", "step", "draft_shape")
_SOUND_SHARE = 0.8  # of our acceptance rate; rounding and other answers cost an engine less than that


def _fastest(results: Sequence[Result]) -> Result | None:
    timed = [result for result in results if result["method"] != "plain" and result["speedup"] is not None]
    return max(timed, key=lambda result: result["speedup"], default=None)


def recommend(validation: Sequence[Result], results: Sequence[Result]) -> dict[str, Any] | None:
    """The choice is made on validation rows alone; the evaluation prompts only say whether it holds up."""
    choice = _fastest(validation)
    if choice is None:
        return None
    # An engine's result follows ours, and has the last word if it has a speedup.
    own, *served = _same_drafter(choice, results)
    measured = next((result for result in served if result["speedup"]), own)
    quoted = (*_IDENTITY, "backend", "speedup", "speedup_interval", "verdict")
    return {key: measured[key] for key in quoted} | {"deploy": measured["verdict"] == "faster"}


def _same_drafter(result: Result, results: Sequence[Result]) -> list[Result]:
    return [other for other in results if all(other[key] == result[key] for key in _IDENTITY)]


def decoder_name(result: Result) -> str:
    return "specalign's decoder" if result["backend"] == OWN else ENGINES[result["backend"]].title


def render(report: dict[str, Any]) -> str:
    own = [result for result in report["results"] if result["backend"] == OWN]
    header = [
        "drafter",
        "step",
        "shape",
        "accept rate",
        "accepted length",
        "chain by position",
        "tokens/s",
        "speedup",
        "",
    ]
    lines = [
        [
            result["name"],
            "" if result["step"] is None else str(result["step"]),
            result["draft_shape"],
            number(result["acceptance_rate"]),
            estimate(result, "accepted_length"),
            " ".join(map(number, result["chain_acceptance_by_position"])),
            *_speed(result),
        ]
        for result in own
    ]
    plain, hardware, kernels = report["results"][0], report["hardware"], report["kernel_path"]
    conditions = [
        f"In specalign's decoder: {plain['num_prompts']} prompts of {plain['dataset']}, temperature "
        f"{plain['temperature']:g}, batch size 1; [95% interval]",
        f"{hardware['device']}, {hardware['threads']} threads, {report['dtype']}; linear layers: {kernels['linear']}; "
        f"decoder layers: {kernels.get('layers', 'stock')}; verify: {kernels['verify']}",
    ]
    advice = _advice(report["recommendation"])
    if reason := report.get("untimed_because"):
        advice = f"Nothing was timed, because {reason}. Acceptance alone does not show that a drafter is faster."
    return "\n".join([*conditions, "", *_table(header, *lines), "", *_notes(own), *_beside_engine(report), advice])


def _table(*lines: Sequence[str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _beside_engine(report: dict[str, Any]) -> list[str]:
    last, engine = report["results"][-1], ENGINES.get(report.get("serve", OWN))
    if last["backend"] == OWN:
        return [f"These speeds are not {engine.title}'s. To measure there, give eval.server.url."] if engine else []
    own, served = _same_drafter(last, report["results"])
    lines = [
        [decoder_name(result), number(result["acceptance_rate"]), estimate(result, "accepted_length"), *_speed(result)]
        for result in (own, served)
    ]
    header = [f"{_label(own)} as {own['draft_shape']}", "accept rate", "accepted length", "tokens/s", "speedup", ""]
    return ["", *_table(header, *lines), "", *_engine_notes(own, served)]


def _engine_notes(own: Result, served: Result) -> Iterator[str]:
    title = decoder_name(served)
    if served["speedup"] is None:
        yield f"For a speedup in {title}, also give eval.server.plain_url: the same target with no drafter."
    if served["matches_specalign"] is not None:
        plain = "" if served["matches_plain"] is None else f", and {served['matches_plain']:.0%} its own plain ones"
        yield (
            f"Of {title}'s {served['num_prompts']} answers, {served['matches_specalign']:.0%} equal specalign's"
            f"{plain}. Engines round in their own ways; a share near zero suggests another target."
        )
    if (served["acceptance_rate"] or 0) < _SOUND_SHARE * (own["acceptance_rate"] or 0):
        yield (
            f"{title} accepts clearly less than specalign's decoder. Check that it serves this export with the card's "
            "settings. Above temperature 0 some loss is expected, since engines draft greedily."
        )


def _speed(result: Result) -> list[str]:
    if result.get("estimated_speedup"):
        return [f"~{result['estimated_tokens_per_second']:.1f}", f"~{result['estimated_speedup']:.2f}", "estimate"]
    verdict = "replayed" if result.get("replayed") else result["verdict"] or ""
    return [number(result["tokens_per_second"], ".1f"), estimate(result, "speedup"), verdict]


def _notes(results: Sequence[Result]) -> list[str]:
    notes = [
        f"{_label(result)} changes the untrained draft's accepted length by "
        f"{estimate(result, 'accepted_length_gain', '+.2f')}."
        for result in results
        if result.get("accepted_length_gain") is not None
    ]
    differing = [result for result in results if result["matches_plain"] not in (None, 1)]
    notes += [
        f"{_label(result)} differs from plain decoding on {1 - result['matches_plain']:.0%} of the answers, at "
        f"logit gaps of up to {max(difference['logit_gap'] for difference in result['differences']):.2g}. Rounding "
        "flips near-ties, above all in 16 bits; a large gap is a fault."
        for result in differing
    ]
    if results[0]["matches_plain"] and not differing:
        notes.append("Every decoded answer equals plain decoding's, token for token.")
    if any(result.get("estimated_speedup") for result in results):
        notes.append("~ marks an estimate: that checkpoint's acceptance was replayed, and its speed was not timed.")
    return notes


def _advice(choice: dict[str, Any] | None) -> str:
    if choice is None:
        return "No recommendation: choosing needs timed validation rows, from a corpus (stage=generate)."
    finding = f"{_label(choice)} as {choice['draft_shape']}, at {estimate(choice, 'speedup')} times plain speed"
    finding += f" in {decoder_name(choice)}"
    if choice["deploy"]:
        return f"Deploy {finding}. It was chosen on the validation rows."
    outcome = "slower than" if choice["verdict"] == "slower" else "not clearly faster than"
    return f"Keep plain decoding. The best drafter on the validation rows is {outcome} plain: {finding}."


def _label(result: Result) -> str:
    return result["name"] if result["step"] is None else f"{result['name']} step {result['step']}"


def number(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def estimate(result: Result, key: str, spec: str = ".2f") -> str:
    interval = result[f"{key}_interval"] if result["method"] != "plain" else None
    bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
    return number(result[key], spec) + bounds

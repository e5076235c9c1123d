"""report.json: its recommendation, and how it is printed."""

from collections.abc import Sequence
from typing import Any

FORMAT_VERSION = 1

Result = dict[str, Any]
_IDENTITY = ("name", "method", "step", "draft_shape")


def fastest(results: Sequence[Result]) -> Result | None:
    timed = [result for result in results if result["method"] != "plain" and result["speedup"] is not None]
    return max(timed, key=lambda result: result["speedup"], default=None)


def recommend(validation: Sequence[Result], results: Sequence[Result]) -> dict[str, Any] | None:
    """The choice is made on validation rows alone; the evaluation prompts only say whether it holds up."""
    choice = fastest(validation)
    if choice is None:
        return None
    measured = next(result for result in results if all(result[key] == choice[key] for key in _IDENTITY))
    quoted = (*_IDENTITY, "speedup", "speedup_interval", "verdict")
    return {key: measured[key] for key in quoted} | {"deploy": measured["verdict"] == "faster"}


def render(report: dict[str, Any]) -> str:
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
            _number(result["acceptance_rate"]),
            _estimate(result, "accepted_length"),
            " ".join(map(_number, result["chain_acceptance_by_position"])),
            *_speed(result),
        ]
        for result in report["results"]
    ]
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in (header, *lines)]
    plain, hardware, kernels = report["results"][0], report["hardware"], report["kernel_path"]
    conditions = [
        f"{plain['num_prompts']} prompts of {plain['dataset']}, temperature {plain['temperature']:g}, batch size 1; "
        "[95% interval]",
        f"{hardware['device']}, {hardware['threads']} threads, {report['dtype']}; linear layers: {kernels['linear']}; "
        f"decoder layers: {kernels.get('layers', 'stock')}; verify: {kernels['verify']}",
    ]
    advice = _advice(report["recommendation"])
    if reason := report.get("untimed_because"):
        advice = f"Nothing was timed, because {reason}. Acceptance alone does not show that a drafter is faster."
    return "\n".join([*conditions, "", *table, "", *_notes(report["results"]), advice])


def _speed(result: Result) -> list[str]:
    if result.get("estimated_speedup"):
        return [f"~{result['estimated_tokens_per_second']:.1f}", f"~{result['estimated_speedup']:.2f}", "estimate"]
    verdict = "replayed" if result.get("replayed") else result["verdict"] or ""
    return [_number(result["tokens_per_second"], ".1f"), _estimate(result, "speedup"), verdict]


def _notes(results: Sequence[Result]) -> list[str]:
    notes = [
        f"{_label(result)} changes the untrained draft's accepted length by "
        f"{_estimate(result, 'accepted_length_gain', '+.2f')}."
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
    finding = f"{_label(choice)} as {choice['draft_shape']}, at {_estimate(choice, 'speedup')} times plain speed"
    if choice["deploy"]:
        return f"Deploy {finding}. It was chosen on the validation rows."
    outcome = "slower than" if choice["verdict"] == "slower" else "not clearly faster than"
    return f"Keep plain decoding. The best drafter on the validation rows is {outcome} plain: {finding}."


def _label(result: Result) -> str:
    return result["name"] if result["step"] is None else f"{result['name']} step {result['step']}"


def _number(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def _estimate(result: Result, key: str, spec: str = ".2f") -> str:
    interval = result[f"{key}_interval"] if result["method"] != "plain" else None
    bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
    return _number(result[key], spec) + bounds

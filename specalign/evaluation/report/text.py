"""report.json: its recommendation, and how it is put into words."""

from collections.abc import Iterator, Sequence
from typing import Any

from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.evaluation.report.advice import BEYOND_TRAINING
from specalign.evaluation.results import Result, alike, decoder_name, estimate, label, number, own_results
from specalign.evaluation.sweep import findings

FORMAT_VERSION = 1

_SOUND_SHARE = 0.8  # of our acceptance rate; rounding and other answers cost an engine less than that


def recommend(validation: Sequence[Result], results: Sequence[Result]) -> dict[str, Any] | None:
    """The choice is made on validation rows alone; the evaluation prompts only say whether it holds up."""
    timed = [result for result in validation if result["method"] != "plain" and result["speedup"] is not None]
    if not timed:
        return None
    # An engine's result has the last word, if it has a speedup.
    own, *served = alike(max(timed, key=lambda result: result["speedup"]), results)
    measured = next((result for result in served if result["speedup"]), own)
    quoted = ("name", "method", "step", "draft_shape", "backend", "speedup", "speedup_interval", "verdict")
    return {key: measured[key] for key in quoted} | {"deploy": measured["verdict"] == "faster"}


def render(report: dict[str, Any]) -> str:
    header = ["drafter", "step", "shape", "accept rate", "accepted length", "chain by position", "tokens/s", "speedup"]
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
        for result in own_results(report)
    ]
    choice = report["recommendation"]
    blocks = [
        conditions(report),
        _table([*header, ""], *lines),
        _beside_engine(report),
        _swept(report.get("sweep_results", [])),
        [*notes(own_results(report)), *engine_notes(report), *audit_lines(report["audit"])],
        [f"- {piece['text']}" for piece in report["advice"] if piece["kind"] != BEYOND_TRAINING],
        [f"{headline(report)}. {decision(report)}"],
        [choice["serve_command"], choice["serve_note"]] if choice and choice["deploy"] else [],
    ]
    return "\n\n".join("\n".join(filter(None, block)) for block in blocks if block)


def conditions(report: dict[str, Any]) -> list[str]:
    plain, hardware, kernels = report["results"][0], report["hardware"], report["kernel_path"]
    return [
        f"In specalign's decoder: {plain['num_prompts']} prompts of {plain['dataset']}, temperature "
        f"{plain['temperature']:g}, batch size 1; [95% interval]",
        f"{hardware['device']}, {hardware['threads']} threads, {report['dtype']}; linear layers: {kernels['linear']}; "
        f"decoder layers: {kernels['layers']}; verify: {kernels['verify']}",
    ]


def headline(report: dict[str, Any]) -> str:
    choice = report["recommendation"]
    if not report["audit"]["passed"]:
        return "Do not deploy: the audit failed"
    if choice is None:
        return "No recommendation"
    return f"Deploy {label(choice)} as {choice['draft_shape']}" if choice["deploy"] else "Keep plain decoding"


def decision(report: dict[str, Any]) -> str:
    choice, audit = report["recommendation"], report["audit"]
    if not audit["passed"]:
        chance = f" A sound decoder fails the sampling test once in {1 / audit['sampling']['level']:,.0f} seeds."
        return (
            f"The output of {label(audit)} was not the target's.{chance * audit['greedy']['passed']} Evaluate again "
            "with another seed, and then with target.layer_kernel=stock target.linear_kernel=stock."
        )
    if reason := report["untimed_because"]:
        return f"Nothing was timed, because {reason}. Acceptance alone does not show that a drafter is faster."
    if choice is None:
        return "Choosing needs timed validation rows, from a corpus (stage=generate), and a drafter that can be served."
    speed = f"{estimate(choice, 'speedup')} times plain speed in {decoder_name(choice)}"
    if choice["deploy"]:
        return f"It ran at {speed}. It was chosen on the validation rows, and measured on other prompts."
    outcome = "slower than" if choice["verdict"] == "slower" else "not clearly faster than"
    return (
        f"The best drafter on the validation rows is {outcome} plain: {label(choice)} as {choice['draft_shape']}, at "
        f"{speed}."
    )


def audit_lines(audit: dict[str, Any]) -> list[str]:
    greedy, sampling = audit["greedy"], audit["sampling"]
    lines = [
        f"Greedy: {greedy['num_equal']} of {greedy['num_answers']} answers ({greedy['num_tokens']} tokens) of "
        f"{label(audit)} equal those of {audit['reference']}."
    ]
    for found in greedy["differences"]:
        cause = "a near-tie, which rounding can flip"
        if not found["is_near_tie"]:
            cause = f"A FAULT, since gaps of up to {found['largest_gap']:.2g} are beyond rounding"
        lines.append(
            f"Answer {found['prompt'] + 1} first differs at token {found['position'] + 1}, with a logit gap of "
            f"{found['logit_gap']:.2g}: {cause}."
        )
    finding = "fit" if sampling["passed"] else "DO NOT FIT"
    lines.append(
        f"Sampling: {sampling['num_tokens']} tokens at temperature {sampling['temperature']:g} {finding} its "
        f"distribution (p = {sampling['p_value']:.2g}; the test fails below {sampling['level']:g}). Its estimated "
        f"power against {sampling['power_against']} is {sampling['power']:.0%}."
    )
    if sampling["num_excluded"]:
        lines.append(f"{sampling['num_excluded']} of those tokens lie outside what top-k and top-p allow.")
    return lines + ["That is a weak test. Raise eval.audit_tokens."] * (sampling["power"] < 0.5)


def notes(results: Sequence[Result]) -> list[str]:
    lines = [
        f"{label(result)} changes the untrained draft's accepted length by "
        f"{estimate(result, 'accepted_length_gain', '+.2f')}."
        for result in results
        if result.get("accepted_length_gain") is not None
    ]
    differing = [result for result in results if result["matches_plain"] not in (None, 1)]
    lines += [
        f"{label(result)} differs from plain decoding on {1 - result['matches_plain']:.0%} of the answers, at "
        f"logit gaps of up to {max(difference['logit_gap'] for difference in result['differences']):.2g}. Rounding "
        "flips near-ties, above all in 16 bits; a large gap is a fault."
        for result in differing
    ]
    if results[0]["matches_plain"] and not differing:
        lines.append("Every decoded answer equals plain decoding's, token for token.")
    looping = [result for result in results if result["method"] != "plain" and result.get("looping_share")]
    if most := max(looping, key=lambda result: result["accepted_length"], default=None):
        others = most["accepted_length_without_loops"]
        lines.append(
            f"{most['looping_share']:.0%} of the answers repeat themselves, which flatters a drafter."
            + (
                f" On the others, {label(most)} as {most['draft_shape']} has accepted length {others:.2f}."
                if others
                else ""
            )
        )
    confident = [result for result in results if result.get("calibration_error_by_position")]
    for result in {result["name"]: result for result in confident}.values():
        worst = max(result["calibration_error_by_position"])
        lines.append(f"The confidence of {label(result)} has a calibration error of up to {worst:.1%}.")
    if any(result.get("estimated_speedup") for result in results):
        lines.append("~ marks an estimate: that checkpoint's acceptance was replayed, and its speed was not timed.")
    return lines


def engine_notes(report: dict[str, Any]) -> Iterator[str]:
    if report["results"][-1]["backend"] == OWN_DECODER:
        if engine := ENGINES.get(report["serve"]):
            yield f"These speeds are not {engine.title}'s. To measure there, give eval.server.url."
        return
    own, served = alike(report["results"][-1], report["results"])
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


def _beside_engine(report: dict[str, Any]) -> list[str]:
    last = report["results"][-1]
    if last["backend"] == OWN_DECODER:
        return []
    lines = [
        [decoder_name(result), number(result["acceptance_rate"]), estimate(result, "accepted_length"), *_speed(result)]
        for result in alike(last, report["results"])
    ]
    header = [f"{label(last)} as {last['draft_shape']}", "accept rate", "accepted length", "tokens/s", "speedup", ""]
    return _table(header, *lines)


def _swept(results: Sequence[Result]) -> list[str]:
    lines = [
        [
            *(str(result["batch_size"]), str(result["context_length"] or "own"), label(result), result["draft_shape"]),
            *(estimate(result, "accepted_length"), *_speed(result)),
        ]
        for result in results
    ]
    header = ["batch", "context", "drafter", "shape", "accepted length", "tokens/s", "speedup", ""]
    return [*_table(header, *lines), *findings(results)] if results else []


def _table(*lines: Sequence[str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _speed(result: Result) -> list[str]:
    if result.get("estimated_speedup"):
        return [f"~{result['estimated_tokens_per_second']:.1f}", f"~{result['estimated_speedup']:.2f}", "estimate"]
    verdict = "replayed" if result.get("replayed") else result["verdict"] or ""
    return [number(result["tokens_per_second"], ".1f"), estimate(result, "speedup"), verdict]

"""From a decoder's outputs to the figures of a report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specalign.decoding.request_stats import RequestStats, request_stats
from specalign.decoding.sequence import RequestOutput
from specalign.evaluation.calibration import calibration_errors
from specalign.evaluation.metrics import Acceptance, bootstrap, is_looping
from specalign.utils.files import digest

_UNKNOWN: tuple[float | None, list[float] | None] = (None, None)
DEFINITIONS = {
    "acceptance_rate": "accepted draft tokens / drafted tokens; for a tree, over the depth offered",
    "accepted_length": "tokens emitted per target pass after the prefill, the target's own token included",
    "acceptance_by_position": "of the rounds that offered position k, the share that accepted it (cumulative)",
    "conditional_acceptance_by_position": "the same, among the rounds that also accepted every earlier position",
    "chain_acceptance_by_position": "acceptance_by_position of this checkpoint drafting a chain",
    "calibration_error_by_position": "a chain with confidences only: the mean gap, in ten bins, between the foretold "
    "and the observed share of drafts accepted through position k",
    "looping_share": "the share of answers in which over a quarter of the runs of 8 tokens repeat an earlier one",
    "accepted_length_without_loops": "accepted_length over the other answers",
    "tokens_per_second": "measured, prefill and its one token excluded",
    "speedup": "tokens_per_second over plain decoding's: same kernels, same prompts, taking turns in one run",
    "end_to_end_speedup": "the same with the prefill included, the drafter's too",
    "replayed": "acceptance comes from drafting along one stored pass of the target, and nothing was timed",
    "estimated_*": "not measured: a timed checkpoint of the same drafter and shape, scaled by accepted length",
    "accepted_length_gain": "accepted_length minus the untrained draft's, on the same prompts",
    "matches_plain": "greedy only: the share of answers equal to plain decoding's, token for token",
    "differences": "greedy only: where each other answer first differs, and the gap between the two tokens' logits",
    "by_*": "accepted_length and speedup over the rounds of one category, or one range of context lengths",
    "sweep_results": "tokens_per_second is of all rows together, intervals are over batches, and mean_rows is how many "
    "rows a pass held, since some finish early",
    "backend": "whose decoder was measured: specalign's own, or a serving engine's by its own counters and clock",
    "matches_specalign": "an engine, greedy only: the share of its answers equal to those of specalign's decoder",
    "verdict": "faster or slower where the speedup's interval excludes 1, and otherwise unclear",
    "*_interval": "95% percentile bootstrap over prompts, paired for comparisons",
}


def _ratio_of_ratios(a: NDArray, b: NDArray, c: NDArray, d: NDArray) -> NDArray:
    return (a / b) / (c / d)


def _decoding(outputs: Sequence[RequestStats]) -> tuple[list[int], list[float]]:
    return [len(output.token_ids) - 1 for output in outputs], [output.decode_seconds for output in outputs]


def _end_to_end(outputs: Sequence[RequestStats]) -> tuple[list[int], list[float]]:
    seconds = [output.prefill_seconds + output.decode_seconds for output in outputs]
    return [len(output.token_ids) for output in outputs], seconds


def _passes(outputs: Sequence[RequestStats]) -> tuple[list[int], list[int]]:
    return [len(output.token_ids) - 1 for output in outputs], [output.num_rounds for output in outputs]


def _with_interval(name: str, estimate: tuple[float | None, list[float] | None]) -> dict[str, Any]:
    return {name: estimate[0], f"{name}_interval": estimate[1]}


def figures(outputs: Sequence[RequestOutput], plain: Sequence[RequestOutput], is_greedy: bool) -> dict[str, Any]:
    acceptance, tallies = (
        Acceptance.of([r for output in outputs for r in output.rounds]),
        list(map(request_stats, outputs)),
    )
    return tallied_figures(tallies, tallies if outputs is plain else list(map(request_stats, plain)), is_greedy) | {
        "acceptance_by_position": acceptance.by_position,
        "conditional_acceptance_by_position": acceptance.conditional_by_position,
        "calibration_error_by_position": calibration_errors(outputs),
    }


def tallied_figures(
    outputs: Sequence[RequestStats], plain: Sequence[RequestStats] | None, is_greedy: bool
) -> dict[str, Any]:
    """Those that need no single rounds, which an engine does not give."""
    accepted, offered = [output.accepted for output in outputs], [output.offered for output in outputs]
    length, length_interval = bootstrap(np.divide, *_passes(outputs))
    has_rounds = length is not None
    others = [output for output in outputs if not is_looping(output.token_ids)]
    num_tokens, num_rounds = map(sum, _passes(others))
    speedup = end_to_end = _UNKNOWN
    matches = None
    if plain:
        speedup = bootstrap(_ratio_of_ratios, *_decoding(outputs), *_decoding(plain)) if has_rounds else _UNKNOWN
        end_to_end = bootstrap(_ratio_of_ratios, *_end_to_end(outputs), *_end_to_end(plain))
        matches = [ours.token_ids == theirs.token_ids for ours, theirs in zip(outputs, plain, strict=True)]
    return {
        **_with_interval("acceptance_rate", bootstrap(np.divide, accepted, offered)),
        **_with_interval("accepted_length", (length or 1.0, length_interval)),
        **_with_interval("tokens_per_second", bootstrap(np.divide, *_decoding(outputs)) if has_rounds else _UNKNOWN),
        **_with_interval("speedup", speedup),
        **_with_interval("end_to_end_speedup", end_to_end),
        "looping_share": 1 - len(others) / len(outputs),
        "accepted_length_without_loops": num_tokens / num_rounds if num_rounds else None,
        "verdict": _verdict(speedup[1]) if plain and outputs is not plain else None,
        "matches_plain": sum(matches) / len(matches) if matches and is_greedy else None,
        "num_prompts": len(outputs),
        "num_tokens": sum(len(output.token_ids) for output in outputs),
        "per_prompt": [
            {
                "answer": digest(output.token_ids),
                "tokens": len(output.token_ids),
                "rounds": output.num_rounds,
                "prefill_seconds": output.prefill_seconds,
                "decode_seconds": output.decode_seconds,
            }
            for output in outputs
        ],
    }


def without_times(result: dict[str, Any]) -> dict[str, Any]:
    speeds = [
        f"{name}{suffix}"
        for name in ("tokens_per_second", "speedup", "end_to_end_speedup")
        for suffix in ("", "_interval")
    ]
    per_prompt = [counts | dict.fromkeys(["prefill_seconds", "decode_seconds"]) for counts in result["per_prompt"]]
    return result | dict.fromkeys([*speeds, "verdict"]) | {"per_prompt": per_prompt}


def estimated_speed(result: dict[str, Any], results: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """A round costs the same at every checkpoint of a drafter, so speed follows accepted length."""
    kin = [other for other in results if all(other[key] == result[key] for key in ("name", "method", "draft_shape"))]
    # The untrained draft may share the name, and be another model.
    timed = next((other for other in kin if other["speedup"] and other["step"]), None) if result["replayed"] else None
    return {
        f"estimated_{key}": timed[key] * result["accepted_length"] / timed["accepted_length"] if timed else None
        for key in ("tokens_per_second", "speedup")
    }


def gain(outputs: Sequence[RequestOutput], untrained: Sequence[RequestOutput]) -> dict[str, Any]:
    after, before = (_passes(list(map(request_stats, answers))) for answers in (outputs, untrained))
    estimate = bootstrap(lambda a, b, c, d: a / b - c / d, *after, *before)
    return _with_interval("accepted_length_gain", estimate)


def _verdict(interval: list[float] | None) -> str:
    if interval is None or interval[0] <= 1 <= interval[1]:
        return "unclear"
    return "faster" if interval[0] > 1 else "slower"

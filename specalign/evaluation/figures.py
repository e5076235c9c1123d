"""Computes a result's figures from a decoder's outputs and those of plain decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from specalign.decoding.request import RequestOutput
from specalign.decoding.request_stats import RequestStats, request_stats
from specalign.evaluation.calibration import calibration_errors
from specalign.evaluation.metrics import Acceptance, Estimate, bootstrap, is_looping
from specalign.evaluation.results import Figures, PromptCounts, Result, Setup, Verdict
from specalign.utils.digests import digest


@dataclass(frozen=True)
class _Columns:
    """The counts and times that `bootstrap` resamples. Each list has one value for each prompt."""

    decode_tokens: list[int]  # without the prefill's token
    decode_seconds: list[float]
    total_tokens: list[int]
    total_seconds: list[float]
    rounds: list[int]
    drafted: list[int]
    accepted: list[int]

    @classmethod
    def of(cls, answers: Sequence[RequestStats]) -> "_Columns":
        return cls(
            decode_tokens=[len(answer.token_ids) - 1 for answer in answers],
            decode_seconds=[answer.decode_seconds for answer in answers],
            total_tokens=[len(answer.token_ids) for answer in answers],
            total_seconds=[answer.prefill_seconds + answer.decode_seconds for answer in answers],
            rounds=[answer.num_rounds for answer in answers],
            drafted=[answer.offered for answer in answers],
            accepted=[answer.accepted for answer in answers],
        )


def speed_ratio(tokens: NDArray, seconds: NDArray, plain_tokens: NDArray, plain_seconds: NDArray) -> NDArray:
    """Computes a speedup, as a statistic for `bootstrap`."""
    return (tokens / seconds) / (plain_tokens / plain_seconds)


def compute_figures(answers: Sequence[RequestStats], plain: Sequence[RequestStats] | None, is_greedy: bool) -> Figures:
    """Computes acceptance and speed and, if `plain` is given, the speedup over it.

    For plain decoding itself, pass the same object twice. It then gets no verdict.
    """
    columns = _Columns.of(answers)
    acceptance_rate = bootstrap(np.divide, columns.accepted, columns.drafted)
    accepted_length = bootstrap(np.divide, columns.decode_tokens, columns.rounds)
    has_rounds = accepted_length.value is not None  # false if every answer ended at the prefill

    speed = Estimate()
    if has_rounds:
        speed = bootstrap(np.divide, columns.decode_tokens, columns.decode_seconds)

    figures = Figures(
        acceptance_rate=acceptance_rate.value,
        acceptance_rate_interval=acceptance_rate.interval,
        accepted_length=accepted_length.value or 1.0,
        accepted_length_interval=accepted_length.interval,
        tokens_per_second=speed.value,
        tokens_per_second_interval=speed.interval,
    )
    if not plain:
        return figures

    baseline = _Columns.of(plain)
    speedup = Estimate()
    if has_rounds:
        speedup = bootstrap(
            speed_ratio, columns.decode_tokens, columns.decode_seconds, baseline.decode_tokens, baseline.decode_seconds
        )
    end_to_end_speedup = bootstrap(
        speed_ratio, columns.total_tokens, columns.total_seconds, baseline.total_tokens, baseline.total_seconds
    )
    matches = [answer.token_ids == expected.token_ids for answer, expected in zip(answers, plain, strict=True)]
    return replace(
        figures,
        speedup=speedup.value,
        speedup_interval=speedup.interval,
        end_to_end_speedup=end_to_end_speedup.value,
        end_to_end_speedup_interval=end_to_end_speedup.interval,
        verdict=None if answers is plain else _verdict(speedup.interval),
        matches_plain=sum(matches) / len(matches) if is_greedy else None,
    )


def _verdict(speedup_interval: list[float] | None) -> Verdict:
    if speedup_interval is None:
        return "unclear"
    low, high = speedup_interval
    if low <= 1 <= high:
        return "unclear"
    return "faster" if low > 1 else "slower"


def result_from_stats(
    setup: Setup, answers: Sequence[RequestStats], plain: Sequence[RequestStats] | None, is_greedy: bool
) -> Result:
    """Builds a result from the totals of each request, which is all that a serving engine reports."""
    not_looping = _Columns.of([answer for answer in answers if not is_looping(answer.token_ids)])
    length_without_loops = None
    if sum(not_looping.rounds):
        length_without_loops = sum(not_looping.decode_tokens) / sum(not_looping.rounds)

    per_prompt = [
        PromptCounts(
            answer=digest(answer.token_ids),
            tokens=len(answer.token_ids),
            rounds=answer.num_rounds,
            prefill_seconds=answer.prefill_seconds,
            decode_seconds=answer.decode_seconds,
        )
        for answer in answers
    ]
    return Result(
        **vars(setup),
        **vars(compute_figures(answers, plain, is_greedy)),
        num_prompts=len(answers),
        num_tokens=sum(len(answer.token_ids) for answer in answers),
        looping_share=1 - len(not_looping.rounds) / len(answers),
        accepted_length_without_loops=length_without_loops,
        per_prompt=per_prompt,
    )


def result_from_outputs(
    setup: Setup, outputs: Sequence[RequestOutput], plain: Sequence[RequestOutput], is_greedy: bool
) -> Result:
    """Builds a result from the outputs of specalign's decoder, whose rounds add the figures by draft position."""
    stats = _stats(outputs)
    plain_stats = stats if outputs is plain else _stats(plain)
    acceptance = Acceptance.of([round_ for output in outputs for round_ in output.rounds])
    return replace(
        result_from_stats(setup, stats, plain_stats, is_greedy),
        acceptance_by_position=acceptance.by_position,
        conditional_acceptance_by_position=acceptance.conditional_by_position,
        calibration_error_by_position=calibration_errors(outputs),
    )


def _stats(outputs: Sequence[RequestOutput]) -> list[RequestStats]:
    return [request_stats(output) for output in outputs]


def without_times(result: Result) -> Result:
    """Clears every figure that depends on a clock."""
    return replace(
        result,
        tokens_per_second=None,
        tokens_per_second_interval=None,
        speedup=None,
        speedup_interval=None,
        end_to_end_speedup=None,
        end_to_end_speedup_interval=None,
        verdict=None,
        per_prompt=[replace(counts, prefill_seconds=None, decode_seconds=None) for counts in result.per_prompt],
    )


def with_estimated_speed(result: Result, results: Sequence[Result]) -> Result:
    """Estimates the speed of a replayed checkpoint from a timed one of the same drafter and shape, if there is one.

    A round costs the same at every checkpoint of a drafter, so speed is proportional to accepted length.
    """
    if not result.replayed:
        return result

    for timed in results:
        is_same_model = timed.name == result.name and timed.method == result.method
        # Step 0 is the untrained draft model, which may share the name and yet be another model.
        is_comparable = is_same_model and timed.step and timed.draft_shape == result.draft_shape
        if is_comparable and timed.speedup and timed.tokens_per_second:
            return replace(
                result,
                estimated_tokens_per_second=timed.tokens_per_second * result.accepted_length / timed.accepted_length,
                estimated_speedup=timed.speedup * result.accepted_length / timed.accepted_length,
            )
    return result


def accepted_length_gain(outputs: Sequence[RequestOutput], baseline: Sequence[RequestOutput]) -> Estimate:
    """Returns the accepted length of `outputs` minus that of `baseline`, paired by prompt."""

    def difference(tokens: NDArray, rounds: NDArray, baseline_tokens: NDArray, baseline_rounds: NDArray) -> NDArray:
        return tokens / rounds - baseline_tokens / baseline_rounds

    after = _Columns.of(_stats(outputs))
    before = _Columns.of(_stats(baseline))
    return bootstrap(difference, after.decode_tokens, after.rounds, before.decode_tokens, before.rounds)

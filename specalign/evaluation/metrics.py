"""Computes acceptance figures from rounds, and bootstrap intervals from counts for each prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specalign.decoding.request import RoundStats

_NUM_RESAMPLES = 4000
_INTERVAL_QUANTILES = (0.025, 0.975)  # the ends of a 95% interval

_LOOP_NGRAM_SIZE = 8
_LOOP_SHARE = 0.25  # an answer is looping if more of its n-grams than this repeat an earlier one


@dataclass(frozen=True)
class Acceptance:
    """Summarises how much of the drafts the target accepted."""

    accepted_length: float  # tokens emitted per round, the target's own token included
    acceptance_rate: float | None  # accepted draft tokens over drafted ones
    by_position: list[float | None]  # of the rounds that drafted a position, the share that accepted it
    conditional_by_position: list[float | None]  # the same, of the rounds that accepted every earlier position

    @classmethod
    def of(cls, rounds: Sequence[RoundStats]) -> "Acceptance":
        """Computes the figures of these rounds. With no rounds, the accepted length is 1."""
        max_depth = max((round_.offered for round_ in rounds), default=0)
        by_position = []
        conditional_by_position = []
        for position in range(1, max_depth + 1):
            accepted_counts = [round_.accepted for round_ in rounds if round_.offered >= position]
            num_accepting = sum(count >= position for count in accepted_counts)
            num_accepting_earlier = sum(count >= position - 1 for count in accepted_counts)
            by_position.append(_ratio(num_accepting, len(accepted_counts)))
            conditional_by_position.append(_ratio(num_accepting, num_accepting_earlier))

        num_emitted = sum(round_.emitted for round_ in rounds)
        num_accepted = sum(round_.accepted for round_ in rounds)
        num_drafted = sum(round_.offered for round_ in rounds)
        return cls(
            accepted_length=_ratio(num_emitted, len(rounds)) or 1.0,
            acceptance_rate=_ratio(num_accepted, num_drafted),
            by_position=by_position,
            conditional_by_position=conditional_by_position,
        )


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def replay_chain(hits: Sequence[Sequence[bool]]) -> list[RoundStats]:
    """Returns the rounds that a greedy chain would take to decode one answer.

    `hits[k][i]` says whether the draft token at depth k (from 0) equals answer token i.
    """
    chain_length = len(hits)
    answer_length = len(hits[0])

    rounds = []
    position = 1  # token 0 comes from the prefill
    while position < answer_length:
        num_drafted = min(chain_length, answer_length - position - 1)
        num_accepted = 0
        while num_accepted < num_drafted and hits[num_accepted][position + num_accepted]:
            num_accepted += 1
        rounds.append(RoundStats(offered=num_drafted, accepted=num_accepted, emitted=num_accepted + 1))
        position += num_accepted + 1
    return rounds


def is_looping(token_ids: Sequence[int]) -> bool:
    """Returns whether an answer repeats itself, which makes it unusually easy to draft."""
    starts = range(len(token_ids) - _LOOP_NGRAM_SIZE + 1)
    ngrams = [tuple(token_ids[start : start + _LOOP_NGRAM_SIZE]) for start in starts]
    num_repeats = len(ngrams) - len(set(ngrams))
    return num_repeats > _LOOP_SHARE * len(ngrams)


class Estimate(NamedTuple):
    """A figure and its 95% interval. One prompt gives no interval, and a division by zero gives neither."""

    value: float | None = None
    interval: list[float] | None = None


def bootstrap(statistic: Callable[..., NDArray], *columns: Sequence[float]) -> Estimate:
    """Returns `statistic` of the columns' sums, with its 95% percentile bootstrap interval.

    A column has one value for each prompt. Prompts are resampled whole, since the rounds of an answer are not
    independent. All columns share each resample, so comparisons are paired.
    """
    table = np.array(columns, dtype=float)  # [columns, prompts]
    num_prompts = table.shape[1]
    counts = _resample_counts(num_prompts, seed=0)

    with np.errstate(divide="ignore", invalid="ignore"):
        value = statistic(*table.sum(1))
        resampled = statistic(*(table @ counts.T))

    if not np.isfinite(value):
        return Estimate()
    if num_prompts < 2:
        return Estimate(float(value))
    interval = np.quantile(resampled[np.isfinite(resampled)], _INTERVAL_QUANTILES)
    return Estimate(float(value), interval.tolist())


def resample_ratio(numerators: Sequence[float], denominators: Sequence[float], seed: int) -> tuple[float, NDArray]:
    """Returns the ratio of two sums over prompts, and its bootstrap values, for comparing two sets of prompts."""
    table = np.array([numerators, denominators], dtype=float)
    resampled = table @ _resample_counts(table.shape[1], seed).T
    return float(table[0].sum() / table[1].sum()), resampled[0] / resampled[1]


def _resample_counts(num_prompts: int, seed: int) -> NDArray:
    """Returns how often each resample has each prompt, as [resamples, prompts]."""
    return np.random.default_rng(seed).multinomial(num_prompts, [1 / num_prompts] * num_prompts, _NUM_RESAMPLES)

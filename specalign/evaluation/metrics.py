"""Acceptance figures, and intervals for ratios."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specalign.decoding.sequence import RoundStats

_NUM_RESAMPLES = 4000
_LOOP_RUN, _LOOP_SHARE = 8, 0.25


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


@dataclass(frozen=True)
class Acceptance:
    accepted_length: float
    acceptance_rate: float | None
    by_position: list[float | None]
    conditional_by_position: list[float | None]

    @classmethod
    def of(cls, rounds: Sequence[RoundStats]) -> "Acceptance":
        by_position, conditional = [], []
        for position in range(1, max((offered for offered, _, _ in rounds), default=0) + 1):
            reached = [accepted for offered, accepted, _ in rounds if offered >= position]
            survived = sum(accepted >= position for accepted in reached)
            by_position.append(_share(survived, len(reached)))
            conditional.append(_share(survived, sum(accepted >= position - 1 for accepted in reached)))
        return cls(
            _share(sum(round_.emitted for round_ in rounds), len(rounds)) or 1.0,
            _share(sum(round_.accepted for round_ in rounds), sum(round_.offered for round_ in rounds)),
            by_position,
            conditional,
        )


def replay_chain(hits: Sequence[Sequence[bool]]) -> list[RoundStats]:
    """The rounds that a greedy chain would take over one answer.

    hits[k][i] says whether the draft at depth k (from 0) gets answer token i. Token 0 comes from the prefill.
    """
    rounds, position, length = [], 1, len(hits[0])
    while position < length:
        offered = min(len(hits), length - position - 1)
        accepted = next((depth for depth in range(offered) if not hits[depth][position + depth]), offered)
        rounds.append(RoundStats(offered, accepted, accepted + 1))
        position += accepted + 1
    return rounds


def is_looping(token_ids: Sequence[int]) -> bool:
    runs = [tuple(token_ids[start : start + _LOOP_RUN]) for start in range(len(token_ids) - _LOOP_RUN + 1)]
    return len(runs) - len(set(runs)) > _LOOP_SHARE * len(runs)


def bootstrap(statistic: Callable[..., NDArray], *columns: Sequence[float]) -> tuple[float | None, list[float] | None]:
    """`statistic` of the columns' sums, and its 95% percentile interval.

    A column has one value a prompt. Prompts are resampled whole, since the rounds of an answer are not independent,
    and across all columns at once, so comparisons are paired.
    """
    table = np.array(columns, dtype=float)
    num_prompts = table.shape[1]
    counts = np.random.default_rng(0).multinomial(num_prompts, [1 / num_prompts] * num_prompts, _NUM_RESAMPLES)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, resampled = statistic(*table.sum(1)), statistic(*(table @ counts.T))
    if not np.isfinite(value):
        return None, None
    if num_prompts < 2:
        return float(value), None
    return float(value), np.quantile(resampled[np.isfinite(resampled)], [0.025, 0.975]).tolist()

"""Says whether a drafter is accepted less on new traffic than on held-out rows of the corpus that it learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from specalign.evaluation.metrics import resample_ratio
from specalign.evaluation.results import DrafterWithShape, PromptCounts

RefreshVerdict = Literal["due", "not_due", "unclear"]

TOLERATED_RATIO = 0.9  # of the accepted length on new traffic to that on the drafter's own
_MIN_PROMPTS = 4  # on each side; fewer give an interval that is too narrow


@dataclass(frozen=True, kw_only=True)
class Refresh(DrafterWithShape):
    """Compares one drafter's accepted length on two sets of prompts, under the same settings."""

    new_accepted_length: float
    own_accepted_length: float
    num_new_prompts: int
    num_own_prompts: int
    ratio: float
    ratio_interval: list[float]
    verdict: RefreshVerdict


def judge_refresh(
    drafter: DrafterWithShape, new: Sequence[PromptCounts], own: Sequence[PromptCounts]
) -> Refresh | None:
    """Returns None if either set has no round."""
    new = [counts for counts in new if counts.rounds]
    own = [counts for counts in own if counts.rounds]
    if not new or not own:
        return None

    new_length, new_resampled = _accepted_length(new, seed=0)
    own_length, own_resampled = _accepted_length(own, seed=1)
    low, high = np.quantile(new_resampled / own_resampled, [0.025, 0.975]).tolist()
    ratio = new_length / own_length

    verdict: RefreshVerdict = "unclear"
    if min(len(new), len(own)) >= _MIN_PROMPTS:
        if ratio < TOLERATED_RATIO and high < 1:
            verdict = "due"
        elif low >= TOLERATED_RATIO:
            verdict = "not_due"

    return Refresh(
        name=drafter.name,
        method=drafter.method,
        step=drafter.step,
        draft_shape=drafter.draft_shape,
        new_accepted_length=new_length,
        own_accepted_length=own_length,
        num_new_prompts=len(new),
        num_own_prompts=len(own),
        ratio=ratio,
        ratio_interval=[low, high],
        verdict=verdict,
    )


def _accepted_length(answers: Sequence[PromptCounts], seed: int) -> tuple[float, np.ndarray]:
    # The first token comes from the prefill.
    return resample_ratio([counts.tokens - 1 for counts in answers], [counts.rounds for counts in answers], seed)

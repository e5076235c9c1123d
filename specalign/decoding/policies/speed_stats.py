"""Tracks how much time speculation saves: for the decoder as a whole, and for each drafter on each sequence.

Times here are in plain steps, the time of a round with no drafts, and come from the cost model. A drafter saves one
plain step for each of its accepted tokens, less the time spent on drafting and on verifying its nodes.
"""

import math
from dataclasses import dataclass

# The time budget, in plain steps: its first value, its cap, and what it regains in a round in which no drafter runs.
_INITIAL_TIME_BUDGET = 1.5
_MAX_TIME_BUDGET = 8.0
_TIME_BUDGET_REFILL = 0.02

# The fraction of its weight that a round keeps with each later round, in `SpeedStats` and in `DrafterStats`.
_SPEED_DECAY = 0.95
_DRAFTER_DECAY = 0.97

# The exploration bonus of a drafter that has been tried once, in plain steps saved per round.
_EXPLORATION_BONUS = 1.0


class SpeedStats:
    """Tracks the decoder's recent speedup, and the time that it may still lose on speculation.

    That allowance is `time_budget`. What the drafters save in a round is added to it, and what they lose is subtracted.
    While it is zero or less, the policy backs off and runs no drafter. It then refills slowly, so a useless drafter
    slows decoding by only about 2%. A drafter is tried again once the budget covers the time that it needs to catch up.
    All drafters and sequences share this one budget.
    """

    def __init__(self) -> None:
        self.time_budget = _INITIAL_TIME_BUDGET  # in plain steps
        self.num_rounds = 0

        # Decayed sums over the rounds. They start as if a few rounds had run with a speedup of 1.5.
        self._recent_tokens = 6.0
        self._recent_plain_steps = 4.0

    @property
    def speedup(self) -> float:
        """Returns a sequence's recent tokens per plain step, and at least 1, which plain decoding would give."""
        return max(1.0, self._recent_tokens / self._recent_plain_steps)

    def record_round(self, tokens_per_sequence: float, plain_steps: float, steps_saved: float | None) -> None:
        """Records a round that took `plain_steps`. `steps_saved` is the batch's mean, or None if no drafter ran."""
        self._recent_tokens = _SPEED_DECAY * self._recent_tokens + tokens_per_sequence
        self._recent_plain_steps = _SPEED_DECAY * self._recent_plain_steps + plain_steps
        self.num_rounds += 1

        budget_change = _TIME_BUDGET_REFILL if steps_saved is None else steps_saved
        self.time_budget = min(_MAX_TIME_BUDGET, self.time_budget + budget_change)


@dataclass
class DrafterStats:
    """Tracks one drafter on one sequence, so that the choice among drafters can be made as in a multi-armed bandit."""

    num_tokens_behind: int = 0  # tokens generated without this drafter, which it must run on before its next draft

    # Decayed sums over the rounds.
    _num_drafts: float = 0.0
    _steps_saved: float = 0.0

    @property
    def optimistic_savings(self) -> float:
        """Returns an upper confidence bound on the plain steps that a draft saves.

        It is infinite for an untried drafter. It grows while a drafter is unused, which lets one that did badly win.
        """
        if not self._num_drafts:
            return math.inf
        mean_savings = self._steps_saved / self._num_drafts
        return mean_savings + _EXPLORATION_BONUS / math.sqrt(self._num_drafts)

    def record_draft(self, steps_saved: float, num_tokens_behind: int) -> None:
        """Records a round in which this drafter ran."""
        self._num_drafts = _DRAFTER_DECAY * self._num_drafts + 1
        self._steps_saved = _DRAFTER_DECAY * self._steps_saved + steps_saved
        self.num_tokens_behind = num_tokens_behind

    def record_skipped_round(self, num_new_tokens: int, has_caught_up: bool = False) -> None:
        """Records a round without this drafter's draft. It has caught up if it ran for other sequences of the batch."""
        self._num_drafts *= _DRAFTER_DECAY
        self._steps_saved *= _DRAFTER_DECAY
        self.num_tokens_behind = num_new_tokens + (0 if has_caught_up else self.num_tokens_behind)

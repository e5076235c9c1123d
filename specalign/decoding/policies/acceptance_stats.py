"""What the scheduler has learnt from earlier rounds. It holds counts and modelled times, and never reads a clock."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from specalign.decoding.draft_tree import DraftTree

# In rounds of plain decoding: what drafting may lose at first, may save up, and is given for each round sat out.
_FIRST_CREDIT, _MAX_CREDIT, _ALLOWANCE = 1.5, 8.0, 0.02
_MEMORY, _ROUTE_MEMORY = 0.95, 0.97  # a round's weight, a round later
_CURIOSITY = 1.0  # tokens a round that a drafter tried once is given the benefit of

_PRIOR, _DRIFT = np.diag([0.1, 1.0, 0.2]), np.diag([1e-4, 2e-3, 2e-4])


class Calibration:
    """From confidence to the chance of acceptance: a logistic regression, kept up by a Kalman filter.

    It starts by believing the drafter. Nodes below the first level have an offset of their own.
    """

    def __init__(self) -> None:
        self._weights, self._covariance = [1.0, 0.0, 0.0], _PRIOR

    def chance(self, confidence: float, is_deep: bool) -> float:
        slope, offset, deep = self._weights
        return 1 / (1 + math.exp(-max(-20.0, min(20.0, slope * _logit(confidence) + offset + deep * is_deep))))

    def observe(self, confidence: float, is_deep: bool, is_accepted: bool) -> None:
        chance, inputs = self.chance(confidence, is_deep), np.array([_logit(confidence), 1.0, is_deep])
        # The floor keeps a surprise from throwing the weights far.
        variance, direction = max(chance * (1 - chance), 0.03), self._covariance @ inputs
        gain = direction / (1 + variance * (inputs @ direction))
        self._covariance = self._covariance - variance * np.outer(gain, direction) + variance * 4 * _DRIFT
        slope, *offsets = (self._weights + gain * (is_accepted - chance)).tolist()
        self._weights = [max(slope, 0.1), *offsets]


def _logit(confidence: float) -> float:
    # Also for NaN, from a drafter that overflows.
    bounded = min(confidence, 0.999) if confidence > 0.001 else 0.001
    return math.log(bounded / (1 - bounded))


class AcceptanceStats:
    def __init__(self) -> None:
        self.calibrations: dict[tuple[Hashable, str], Calibration] = defaultdict(Calibration)
        self.usual_chances: dict[Hashable, float] = defaultdict(lambda: 0.7)  # of a level's best node
        self.credit = _FIRST_CREDIT  # drafters rest while it is used up
        self.nodes_a_row = 2.0
        self._tokens, self._rounds = 6.0, 4.0

    @property
    def speedup(self) -> float:
        return max(1.0, self._tokens / self._rounds)

    def rate(self, nodes: DraftTree, kind: Hashable) -> None:
        """Gives each node its survival."""
        chances, totals = [1.0], defaultdict[int, float](float)
        for node in nodes[1:]:
            chances.append(self.calibrations[kind, node.source].chance(node.confidence, node.parent > 0))
            totals[node.parent] += chances[-1]
        for node, chance in zip(nodes[1:], chances[1:], strict=True):
            # At most one of some siblings is accepted.
            node.survival = nodes[node.parent].survival * chance / max(1.0, totals[node.parent])

    def observe(self, nodes: DraftTree, kind: Hashable, tokens: list[int]) -> None:
        """The round emitted `tokens`. That also judges the children of an accepted node that were never verified."""
        tip: int | None = 0
        for token in tokens:
            children = [(index, node) for index, node in enumerate(nodes) if node.parent == tip]
            for _, node in children:
                self.calibrations[kind, node.source].observe(node.confidence, node.parent > 0, node.token == token)
            tip = next((index for index, node in children if node.token == token), None)

    def note_chance(self, kind: Hashable, chance: float) -> None:
        self.usual_chances[kind] += (1 - _MEMORY) * (chance - self.usual_chances[kind])

    def note_round(self, tokens: float, rounds: float, nodes: float, profit: float | None) -> None:
        """Each for a row, with time in plain rounds. `profit` is what the drafters saved, if any drafted."""
        self._tokens, self._rounds = _MEMORY * self._tokens + tokens, _MEMORY * self._rounds + rounds
        self.nodes_a_row += (1 - _MEMORY) * (nodes - self.nodes_a_row)
        self.credit = min(_MAX_CREDIT, self.credit + (_ALLOWANCE if profit is None else profit))


@dataclass
class DrafterStats:
    """How one drafter has done on one request."""

    backlog: int = 0  # tokens that it must read before it drafts again
    _tries: float = 0.0
    _profit: float = 0.0

    @property
    def promise(self) -> float:
        """An upper confidence bound, so a drafter that lost is tried again as the memory of that fades."""
        return self._profit / self._tries + _CURIOSITY / math.sqrt(self._tries) if self._tries else math.inf

    def note(self, profit: float | None) -> None:
        self._tries = _ROUTE_MEMORY * self._tries + (profit is not None)
        self._profit = _ROUTE_MEMORY * self._profit + (profit or 0.0)

"""Weighs expected tokens against time.

A second is worth the tokens that the decoder has lately made in one. Taking whatever is expected to yield more than
its time is worth maximises tokens a second over many rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from specalign.decoding.draft_tree import DraftTree
from specalign.decoding.shapes import MAX_BRANCHING

LOOKAHEAD = 8
_LEAST_SURVIVAL = 0.02


@dataclass(frozen=True)
class RoundCosts:
    curve: list[float]  # the seconds of the target's pass, by the drafted tokens in it
    rate: float  # tokens that a second is worth

    def of(self, count: int, more: int) -> float:
        """Of verifying `more` drafted tokens besides `count`."""
        count = min(count, len(self.curve) - 1 - more)
        return self.rate * (self.curve[count + more] - self.curve[count])

    def of_next(self, count: int) -> float:
        """A jump in the curve is spread over the tokens after it."""
        return min(self.of(count, more) / more for more in range(1, LOOKAHEAD + 1))


class Guide:
    """Steers one draft: it goes a level deeper while that is expected to pay for the step and the verifying."""

    def __init__(
        self, prices: RoundCosts, count: int, step: float, chance: Callable[[float, bool], float], usual: float
    ) -> None:
        """count: the tokens that other rows are expected to draft. usual: the chance of a level's best node."""
        self._prices, self._count, self._step, self._chance, self._usual = prices, count, step, chance, usual
        self._frontier, self.num_steps, self.best_chances = [1.0], 0, list[float]()

    def __call__(self, confidences: list[list[float]]) -> list[int]:
        prices, usual = self._prices, self._usual
        chances = [[self._chance(each, self.num_steps > 0) for each in children] for children in confidences]
        survivals = [above * each for above, children in zip(self._frontier, chances, strict=True) for each in children]
        self.best_chances.append(max(chances[0]))
        bar = max(_LEAST_SURVIVAL, prices.of(self._count, LOOKAHEAD) / LOOKAHEAD)
        best, *others = sorted(range(len(survivals)), key=lambda index: -survivals[index])[:MAX_BRANCHING]
        self._count += 1 + sum(survivals[index] > bar for index in others)
        chosen = [best, *(index for index in others if survivals[index] * usual > bar)]
        self._frontier = [survivals[index] for index in chosen]
        yields = accumulate(sum(self._frontier) * usual**levels for levels in range(1, 4))
        for levels, expected in enumerate(yields, 1):
            if expected > max(_LEAST_SURVIVAL, levels * self._step * prices.rate + prices.of(self._count, levels)):
                self.num_steps += 1
                return chosen
        return []


def share(sketches: Sequence[DraftTree], sampled: Sequence[bool], prices: RoundCosts, limit: int) -> list[list[int]]:
    """For each row, the nodes to verify: the likeliest of all rows, as many as pay, and at most `limit` in all.

    Whether a sampled token is verified must not depend on which token it is, and the confidence in the next one
    gives that away. So with a sampled chain among them, each node is decided before any less likely one is looked at.
    """
    # Nothing is learnt of a sampled chain that is not verified, so its first token goes first.
    ranked = sorted(
        (-(float("inf") if is_sampled and index == 1 else nodes[index].survival), index, row)
        for row, (nodes, is_sampled) in enumerate(zip(sketches, sampled, strict=True))
        for index in range(1, len(nodes))
    )[:limit]
    survivals = [-negative for negative, _, _ in ranked]
    if any(sampled):
        count = next((count for count, each in enumerate(survivals) if each <= prices.of_next(count)), len(ranked))
    else:
        yields = list(accumulate((each for each in survivals if each > _LEAST_SURVIVAL), initial=0.0))
        count = max(range(len(yields)), key=lambda count: yields[count] - prices.of(0, count))
    kept = [[0] for _ in sketches]
    for _, index, row in ranked[:count]:
        kept[row].append(index)
    return [sorted(indices) for indices in kept]

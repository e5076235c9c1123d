"""Breaks down one decoder's accepted length and speedup by prompt category and by context length."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from specalign.decoding.request import RequestOutput
from specalign.evaluation.results import CategoryFigures, ContextLengthFigures, GroupFigures, TrainedLengthFigures

_SHORTEST_RANGE = 64  # context lengths are rounded up to a power of two, and at least to this

Key = TypeVar("Key", str, int, bool)


@dataclass
class _Totals:
    """The sums over one group of rounds."""

    prompt_indices: set[int] = field(default_factory=set)
    num_rounds: int = 0
    num_tokens: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Breakdown:
    """Groups a decoder's rounds in several ways, and computes the figures of each group."""

    prompts: Sequence[list[int]]
    outputs: Sequence[RequestOutput]
    plain: Sequence[RequestOutput] | None  # None where nothing was timed

    def by_category(self, categories: Sequence[str]) -> list[CategoryFigures]:
        """Groups by the category of each prompt. With no categories, all prompts are "general"."""

        def category_of(prompt_index: int, context_length: int) -> str:
            return categories[prompt_index] if categories else "general"

        groups = self._figures(category_of)
        return [CategoryFigures(category=category, **vars(figures)) for category, figures in groups.items()]

    def by_context_length(self) -> list[ContextLengthFigures]:
        """Groups by the length of the sequence at the start of each round."""

        def range_of(prompt_index: int, context_length: int) -> int:
            power_of_two = 1 << (context_length - 1).bit_length()
            return max(_SHORTEST_RANGE, power_of_two)

        groups = self._figures(range_of)
        return [ContextLengthFigures(up_to=up_to, **vars(figures)) for up_to, figures in groups.items()]

    def by_trained_length(self, trained_length: int) -> TrainedLengthFigures:
        """Groups by whether the sequence had outgrown the drafter's longest training example."""

        def is_beyond(prompt_index: int, context_length: int) -> bool:
            return context_length > trained_length

        groups = self._figures(is_beyond)
        return TrainedLengthFigures(length=trained_length, within=groups.get(False), beyond=groups.get(True))

    def _figures(self, group_of: Callable[[int, int], Key]) -> dict[Key, GroupFigures]:
        """Returns the figures of each group, sorted. `group_of` takes a prompt's index and a round's context length."""
        plain_totals = self._totals(self.plain, group_of) if self.plain else {}

        figures = {}
        for key, totals in sorted(self._totals(self.outputs, group_of).items()):
            baseline = plain_totals.get(key)
            speedup = None
            if baseline and baseline.seconds and totals.seconds:
                speedup = (totals.num_tokens / totals.seconds) / (baseline.num_tokens / baseline.seconds)
            figures[key] = GroupFigures(
                num_prompts=len(totals.prompt_indices),
                num_rounds=totals.num_rounds,
                accepted_length=totals.num_tokens / totals.num_rounds,
                speedup=speedup,
            )
        return figures

    def _totals(self, outputs: Sequence[RequestOutput], group_of: Callable[[int, int], Key]) -> dict[Key, _Totals]:
        groups: dict[Key, _Totals] = defaultdict(_Totals)
        for prompt_index, (prompt, output) in enumerate(zip(self.prompts, outputs, strict=True)):
            context_length = len(prompt) + 1  # the prefill emits one token
            round_seconds = output.round_seconds or itertools.repeat(0.0)
            for round_, seconds in zip(output.rounds, round_seconds, strict=False):
                totals = groups[group_of(prompt_index, context_length)]
                totals.prompt_indices.add(prompt_index)
                totals.num_rounds += 1
                totals.num_tokens += round_.emitted
                totals.seconds += seconds
                context_length += round_.emitted
        return groups

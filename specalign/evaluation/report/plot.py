"""Lays out the plot of accepted length against training tokens, which page.html draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.evaluation.report.forecast import Forecast

# The edges of the plotting area, in the SVG's units.
_LEFT = 48
_RIGHT = 620
_TOP = 12
_BOTTOM = 262
_UNITS = ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))


@dataclass(frozen=True)
class Point:
    """A position in the SVG."""

    x: float
    y: float


@dataclass(frozen=True)
class Series:
    """One drafter's measured points, its predicted ones, and the two ends of each prediction's interval."""

    name: str
    measured: list[Point]
    predicted: list[Point]
    intervals: list[tuple[Point, Point]]


class CurvePlot:
    """Has a logarithmic axis of tokens, over whole decades, and an axis of accepted length from 1."""

    left = _LEFT
    right = _RIGHT
    top = _TOP
    bottom = _BOTTOM

    def __init__(self, forecasts: Sequence[Forecast]) -> None:
        tokens: list[float] = [point.tokens for forecast in forecasts for point in forecast.curve]
        lengths = [point.accepted_length for forecast in forecasts for point in forecast.curve]
        for forecast in forecasts:
            tokens += [prediction.multiple * forecast.curve[-1].tokens for prediction in forecast.predictions]
            lengths += [prediction.interval[-1] for prediction in forecast.predictions]

        self._first_decade = math.floor(math.log10(max(1, min(tokens))))
        self._last_decade = max(self._first_decade + 1, math.ceil(math.log10(max(1, *tokens))))
        self._highest = max(1.5, math.ceil(2 * max(lengths)) / 2)
        self.series = [self._series(forecast) for forecast in forecasts]

    @property
    def token_ticks(self) -> list[tuple[float, str]]:
        decades = [10**exponent for exponent in range(self._first_decade, self._last_decade + 1)]
        return [(self._point(tokens, 1).x, _abbreviated(tokens)) for tokens in decades]

    @property
    def length_ticks(self) -> list[tuple[float, str]]:
        lengths = [halves / 2 for halves in range(2, round(2 * self._highest) + 1)]
        return [(self._point(1, length).y, f"{length:g}") for length in lengths]

    def _series(self, forecast: Forecast) -> Series:
        last_tokens = forecast.curve[-1].tokens
        predicted = []
        intervals = []
        for prediction in forecast.predictions:
            tokens = prediction.multiple * last_tokens
            low, high = prediction.interval
            predicted.append(self._point(tokens, prediction.accepted_length))
            intervals.append((self._point(tokens, low), self._point(tokens, high)))

        measured = [self._point(point.tokens, point.accepted_length) for point in forecast.curve]
        return Series(forecast.name, measured, predicted, intervals)

    def _point(self, tokens: float, accepted_length: float) -> Point:
        across = (math.log10(max(1, tokens)) - self._first_decade) / (self._last_decade - self._first_decade)
        up = (accepted_length - 1) / (self._highest - 1)
        return Point(round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1))


def _abbreviated(count: int) -> str:
    unit, suffix = next((unit, suffix) for unit, suffix in _UNITS if count >= unit)
    return f"{count / unit:g}{suffix}"

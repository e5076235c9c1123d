"""Forecasts a drafter's accepted length with more data, from the learning curve of its own training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.data.recipe import DATA_FRACTION
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.scaling_law import extrapolate, fit_exponent

_MULTIPLES = (2, 10)
# The law is fitted to the late points only. Just after the warm-up, a curve rises faster than it does with more data.
_FITTED_FROM = 0.24  # of the tokens
_MIN_POINTS = 3
# The interval allows the exponent to be off by these factors. They are a judgement, checked on one target and corpus.
_EXPONENT_FACTORS = (0.6, 1.3)


@dataclass(frozen=True)
class TokenPoint:
    """The accepted length on the validation rows, after training on this many answer tokens with repeats."""

    tokens: int
    accepted_length: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The accepted length that the same recipe and epochs should reach on more data. It is an estimate."""

    multiple: float  # of the data that was trained on
    data_tokens: int
    accepted_length: float
    interval: list[float]


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Holds one drafter's learning curve and predictions, for a greedy chain on the validation rows."""

    name: str
    chain_length: int
    data_tokens: int  # answer tokens in one epoch
    num_epochs: float
    curve: list[TokenPoint]
    predictions: list[Prediction]  # empty if the curve has too few points


def make_forecasts(checkpoints: Sequence[CheckpointManifest]) -> list[Forecast]:
    """Returns a forecast for each drafter that was trained to its end."""
    last_by_name = {manifest.name: manifest for manifest in checkpoints}
    return [forecast for last in last_by_name.values() if (forecast := forecast_from(last))]


def forecast_from(last: CheckpointManifest) -> Forecast | None:
    validation = last.validation
    if not (validation and validation.acceptance_by_position and last.data_tokens and last.num_epochs):
        return None  # it is imported, or of an earlier release
    if last.step < last.num_steps:
        return None

    chain_length = len(validation.acceptance_by_position)
    tokens_per_step = last.data_tokens * last.num_epochs / last.num_steps
    curve = [
        TokenPoint(round(point.step * tokens_per_step), point.accepted_length) for point in last.curve if point.step
    ]

    predictions = []
    if len(curve) >= _MIN_POINTS:
        fitted = _late_points(curve)
        exponent = fit_exponent(
            [point.tokens for point in fitted], [point.accepted_length for point in fitted], chain_length
        )
        multiples = {*_MULTIPLES, 1 / last.recipe.get(DATA_FRACTION, 1)} - {1}
        predictions = [_predict(last, chain_length, exponent, multiple) for multiple in sorted(multiples)]

    return Forecast(
        name=last.name,
        chain_length=chain_length,
        data_tokens=last.data_tokens,
        num_epochs=last.num_epochs,
        curve=curve,
        predictions=predictions,
    )


def _late_points(curve: Sequence[TokenPoint]) -> list[TokenPoint]:
    """Returns the points from about a quarter of the tokens on, and at least the last three."""
    late = [point for point in curve if point.tokens >= _FITTED_FROM * curve[-1].tokens]
    return list(curve[-max(len(late), _MIN_POINTS) :])


def _predict(last: CheckpointManifest, chain_length: int, exponent: float, multiple: float) -> Prediction:
    """Extrapolates from the last checkpoint. The errors of the exponent and of that checkpoint add in quadrature."""
    assert last.validation is not None and last.data_tokens is not None
    length = last.validation.accepted_length
    predicted = extrapolate(length, chain_length, exponent, multiple)

    ends = []
    for factor, length_end in zip(
        _EXPONENT_FACTORS, last.validation.accepted_length_interval or [length] * 2, strict=True
    ):
        from_exponent = extrapolate(length, chain_length, factor * exponent, multiple) - predicted
        from_length = extrapolate(length_end, chain_length, exponent, multiple) - predicted
        ends.append(math.hypot(from_exponent, from_length))

    return Prediction(
        multiple=multiple,
        data_tokens=round(multiple * last.data_tokens),
        accepted_length=predicted,
        interval=[max(1.0, predicted - ends[0]), min(chain_length + 1.0, predicted + ends[1])],
    )

"""Puts into words what a report says about the next run: forecasts, variants and refreshing."""

from collections.abc import Sequence
from itertools import groupby

from specalign.data.recipe import wording
from specalign.evaluation.report.forecast import Forecast
from specalign.evaluation.report.formatting import number
from specalign.evaluation.report.refresh import TOLERATED_RATIO, Refresh
from specalign.evaluation.report.variants import Variant

Table = tuple[list[str], list[list[str]]]  # a header, and rows


def forecast_lines(forecasts: Sequence[Forecast]) -> list[str]:
    lines = []
    for forecast in forecasts:
        if not forecast.predictions:
            lines.append(f"{forecast.name} trained for too few steps for a forecast.")
            continue

        predictions = ", ".join(
            f"{prediction.accepted_length:.2f} [{prediction.interval[0]:.2f}, {prediction.interval[1]:.2f}] with "
            f"{prediction.multiple:.3g} times"
            for prediction in forecast.predictions
        )
        lines.append(
            f"Forecast for {forecast.name}, which has {forecast.curve[-1].accepted_length:.2f} on the validation rows "
            f"from {forecast.data_tokens:,} answer tokens: {predictions} the data."
        )
    return lines


def refresh_lines(refresh: Refresh | None) -> list[str]:
    if refresh is None:
        return []

    headlines = {"due": "A refresh is due.", "not_due": "No refresh is due.", "unclear": "A refresh may be due."}
    remedies = {
        "due": " Append the new prompts to data.path, and run stage=all: training continues from this drafter.",
        "not_due": "",
        "unclear": f" More prompts (eval.max_rows) would show whether that is below {TOLERATED_RATIO}.",
    }
    low, high = refresh.ratio_interval
    return [
        f"{headlines[refresh.verdict]} {refresh.label} has an accepted length of {refresh.new_accepted_length:.2f} on "
        f"{refresh.num_new_prompts} new prompt(s), and {refresh.own_accepted_length:.2f} on {refresh.num_own_prompts} "
        f"held out from its own corpus: a ratio of {refresh.ratio:.2f} [{low:.2f}, {high:.2f}]."
        f"{remedies[refresh.verdict]}"
    ]


def variant_tables(variants: Sequence[Variant]) -> list[Table]:
    """Returns a table for each method, with a column for each setting that differs."""
    tables = []
    for _, of_method in groupby(variants, key=lambda variant: variant.method):
        group = list(of_method)
        header = ["drafter", *map(wording, group[0].settings), "on validation", "accepted length", "shape", "speedup"]
        rows = [
            [
                variant.name,
                *map(str, variant.settings.values()),
                number(variant.validation_accepted_length),
                number(variant.accepted_length),
                variant.draft_shape,
                number(variant.speedup),
            ]
            for variant in group
        ]
        tables.append((header, rows))
    return tables

"""Renders a report's tables, notes and advice for the terminal. `closing.py` renders the verdict that follows them."""

from collections.abc import Sequence

from specalign.evaluation.report import outlook, wording
from specalign.evaluation.report.formatting import decoder_name, number, with_interval
from specalign.evaluation.report.schema import Advice, Report
from specalign.evaluation.results import Result, SweepResult, results_for

_SPEED_HEADER = ["tokens/s", "speedup", ""]  # the last column holds the verdict


def render_details(report: Report) -> str:
    """Returns the conditions, the tables, the notes and the advice, with a blank line between them."""
    notes = wording.result_notes(report.compared_results)
    notes += wording.engine_notes(report)
    notes += wording.audit_lines(report.audit)
    if report.data and report.data.model_written:
        notes.append(report.data.model_written)

    blocks = [
        wording.condition_lines(report),
        _results_table(report.compared_results),
        _engine_table(report.results),
        _sweep_table(report.sweep_results),
        *(_align(header, rows) for header, rows in outlook.variant_tables(report.variants)),
        notes,
        [*outlook.refresh_lines(report.refresh), *outlook.forecast_lines(report.forecasts)],
        [f"- {advice.text}" for advice in report.advice if not is_warning(advice)],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def is_warning(advice: Advice) -> bool:
    """Returns whether this advice is logged as a warning, and so is not printed with the rest."""
    return advice.kind == "beyond_trained_length"


def _results_table(results: Sequence[Result]) -> list[str]:
    header = ["drafter", "step", "shape", "accept rate", "accepted length", "chain by position", *_SPEED_HEADER]
    rows = [
        [
            result.name,
            "" if result.step is None else str(result.step),
            result.draft_shape,
            number(result.acceptance_rate),
            with_interval(result, "accepted_length"),
            " ".join(number(share) for share in result.chain_acceptance_by_position or []),
            *_speed_cells(result),
        ]
        for result in results
    ]
    return _align(header, rows)


def _engine_table(results: Sequence[Result]) -> list[str]:
    """Sets the serving engine's result beside that of specalign's decoder, for the same drafter and shape."""
    served = results[-1]
    if served.backend == results[0].backend:
        return []

    header = [f"{served.label} as {served.draft_shape}", "accept rate", "accepted length", *_SPEED_HEADER]
    rows = [
        [
            decoder_name(result.backend),
            number(result.acceptance_rate),
            with_interval(result, "accepted_length"),
            *_speed_cells(result),
        ]
        for result in results_for(served, results)
    ]
    return _align(header, rows)


def _sweep_table(results: Sequence[SweepResult]) -> list[str]:
    if not results:
        return []

    header = ["batch", "context", "drafter", "shape", "accepted length", *_SPEED_HEADER]
    rows = [
        [
            str(result.batch_size),
            str(result.context_length or "own"),
            result.label,
            result.draft_shape,
            with_interval(result, "accepted_length"),
            *_speed_cells(result),
        ]
        for result in results
    ]
    return _align(header, rows) + wording.sweep_findings(results)


def _speed_cells(result: Result | SweepResult) -> list[str]:
    """Returns the cells under `_SPEED_HEADER`."""
    if isinstance(result, Result) and result.replayed:
        if result.estimated_speedup:
            return [f"~{result.estimated_tokens_per_second:.1f}", f"~{result.estimated_speedup:.2f}", "estimate"]
        return [number(None), number(None), "replayed"]
    return [number(result.tokens_per_second, ".1f"), with_interval(result, "speedup"), result.verdict or ""]


def _align(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table whose columns are padded to their widest cell."""
    table = [header, *rows]
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]

    lines = []
    for row in table:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines

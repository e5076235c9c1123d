"""Renders report.html: the report as one file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, StrictUndefined

from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.report import outlook, wording
from specalign.evaluation.report.formatting import decoder_name, number, with_interval
from specalign.evaluation.report.plot import CurvePlot
from specalign.evaluation.report.schema import Report
from specalign.evaluation.results import Result, results_for

_TEMPLATE = Path(__file__).with_suffix(".html")

_MIN_SPEEDUP_AXIS = 1.5  # the bars' axis reaches at least this speedup
_SPEEDUP_AXIS_MARGIN = 1.05


def render_page(report: Report) -> str:
    """Fills the template. It escapes all text, since prompts and answers may hold markup."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(decoder_name=decoder_name, number=number, with_interval=with_interval)
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))

    compared_results = report.compared_results
    highest_speedup = max(_highest_speedup(result) for result in report.results)
    return template.render(
        report=report,
        own_decoder=OWN_DECODER,
        choice=report.recommendation,
        plain=compared_results[0],
        audited=results_for(report.audit, compared_results)[0],
        headline=wording.headline(report),
        decision=wording.decision(report),
        condition_lines=wording.condition_lines(report),
        audit_lines=wording.audit_lines(report.audit),
        notes=wording.result_notes(compared_results) + wording.engine_notes(report),
        sweep_findings=wording.sweep_findings(report.sweep_results),
        forecast_lines=outlook.forecast_lines(report.forecasts),
        plot=CurvePlot(report.forecasts) if report.forecasts else None,
        refresh_lines=outlook.refresh_lines(report.refresh),
        variant_tables=outlook.variant_tables(report.variants),
        length_axis=max(result.accepted_length for result in report.results),
        speedup_axis=_SPEEDUP_AXIS_MARGIN * max(_MIN_SPEEDUP_AXIS, highest_speedup),
    )


def _highest_speedup(result: Result) -> float:
    """Returns the right end of a result's bar."""
    if result.speedup_interval:
        return result.speedup_interval[-1]
    return result.speedup or 1

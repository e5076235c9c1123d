"""report.html: the report as one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from specalign.evaluation.report import text as wording
from specalign.evaluation.results import alike, decoder_name, estimate, label, number, own_results
from specalign.evaluation.sweep import findings


def render_page(report: dict[str, Any]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {function.__name__: function for function in (decoder_name, estimate, label, number)}
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    own, results = own_results(report), report["results"]
    speedups = [(result["speedup_interval"] or [result["speedup"] or 1])[-1] for result in results]
    return template.render(
        report=report,
        choice=report["recommendation"],
        plain=own[0],
        focus=alike(report["audit"], own)[0],
        headline=wording.headline(report),
        decision=wording.decision(report),
        conditions=wording.conditions(report),
        audit_lines=wording.audit_lines(report["audit"]),
        notes=[*wording.notes(own), *wording.engine_notes(report)],
        swept=report.get("sweep_results", []),
        findings=list(findings(report.get("sweep_results", []))),
        longest=max(result["accepted_length"] for result in results),
        fastest=1.05 * max(1.5, *speedups),
    )

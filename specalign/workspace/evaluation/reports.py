"""Keeps a run's reports: says what one depends on, writes it, and archives the one that it replaces."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from specalign.data.prompts import Prompt
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.report.page import render_page
from specalign.evaluation.report.schema import (
    FORMAT_VERSION,
    Conditions,
    PromptId,
    Report,
    read_report_json,
    write_report,
)
from specalign.evaluation.results import Result
from specalign.utils.digests import digest
from specalign.utils.files import write_json, write_text
from specalign.utils.machine import describe_hardware, describe_software
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_ARCHIVE_FOLDER = "earlier-reports"


def describe_conditions(run: Run, drafters: dict[str, list[StoredDrafter]], prompts: Sequence[Prompt]) -> Conditions:
    """Collects the models, settings, prompts and machine that a report would be measured with."""
    config = run.config
    corpus = run.corpus
    untimed_because = _reason_not_to_time(run)
    return Conditions(
        serve=config.serve,
        target=run.source.identity(),
        draft=run.draft.identity() if run.draft else None,
        corpus=corpus.id if corpus else None,
        checkpoints=[checkpoint.manifest for checkpoints in drafters.values() for checkpoint in checkpoints],
        settings=asdict(config.eval) | {"seed": config.seed},
        prompts=[PromptId(row_id=prompt.row_id, category=prompt.category) for prompt in prompts],
        hardware=describe_hardware(run.placement.device) | {"ranks": run.process_group.size},
        untimed_because=untimed_because,
        dtype=run.dtype,
        software=describe_software(),
    )


def _reason_not_to_time(run: Run) -> str | None:
    if not run.config.eval.timed:
        return "eval.timed is false"
    if run.placement.sharded_over:
        reason = "the target is sharded, and gathering its weights would flatter every drafter"
        log.info("evaluate: only acceptance is measured, because %s.", reason)
        return reason
    return None


def digest_inputs(run: Run, conditions: Conditions, prompts: Sequence[Prompt]) -> str:
    """Returns the digest that an earlier report must have, to be reused."""
    token_ids = [prompt.token_ids for prompt in prompts]
    kernels = [run.placement.linear.name, run.placement.layer_kernel]
    if run.config.draft.compress is not None:
        kernels.append(run.placement.drafter_path.name)
    if run.config.evaluates_in_vllm:
        kernels = [*run.config.vllm.program, run.vllm.description]
    return digest([conditions.to_json(), token_ids, kernels])


def save_report(run: Run, report: Report) -> None:
    """Writes report.json and report.html, and moves an earlier report.json to the archive."""
    # The jobs of a Hydra sweep take turns, so that each archives the report before its own.
    with run.lock("report") as lock:
        lock.acquire(write=True, wait=True)

        # It is archived as it was stored, so that it keeps any key that `Report` lacks.
        if earlier := read_report_json(run.report_file):
            archived = run.folder / _ARCHIVE_FOLDER / f"report-{digest(earlier)}.json"
            write_json(archived, earlier)
            log.info("The earlier report is kept as %s.", archived)

        write_report(run.report_file, report)
        save_page(run, report)


def save_page(run: Run, report: Report) -> None:
    """Writes report.html."""
    write_text(run.page_file, render_page(report))


def save_unaudited(
    run: Run, conditions: Conditions, results: Sequence[Result], validation_results: Sequence[Result]
) -> None:
    """Archives the measurements of an evaluation that failed before it had a report."""
    measurements = {
        "results": [result.to_json() for result in results],
        "validation_results": [result.to_json() for result in validation_results],
        **conditions.to_json(),
    }
    path = run.folder / _ARCHIVE_FOLDER / f"unaudited-{digest(measurements)}.json"
    write_json(path, measurements | {"format_version": FORMAT_VERSION})
    log.warning("The sweep or the audit did not finish, so there is no report. The measurements are kept in %s.", path)

"""stage=evaluate: chooses on the validation rows, and reports on the evaluation prompts."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from specalign.data.prompts import Prompt, spread_over_categories
from specalign.data.splits import TEST, VALIDATION
from specalign.decoding.loop import Decoder
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.registry import OWN_DECODER
from specalign.evaluation.comparison import Candidate, Workload, compare
from specalign.evaluation.figures import DEFINITIONS
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.evaluation.report.advice import BEYOND_TRAINING, advise
from specalign.evaluation.report.page import render_page
from specalign.evaluation.report.text import FORMAT_VERSION, recommend, render
from specalign.evaluation.results import Result, is_of
from specalign.evaluation.sweep import sweep
from specalign.stages.candidates import choose_candidates
from specalign.stages.inspection import inspect_drafter
from specalign.utils.errors import require
from specalign.utils.files import digest, read_versioned, write_json, write_text
from specalign.utils.machine import describe_hardware, describe_software
from specalign.workspace.run import Run
from specalign.workspace.serving import how_to_serve

log = logging.getLogger(__name__)

_ARCHIVE = "earlier-reports"
_TRACKED = (
    "name",
    "step",
    "backend",
    "draft_shape",
    "acceptance_rate",
    "accepted_length",
    "tokens_per_second",
    "speedup",
)


def evaluate(
    run: Run, drafters: dict[str, list[StoredDrafter]], reuse: bool, trial: EngineBenchmark | None = None
) -> None:
    config, settings = run.config, run.config.eval
    unseen = unseen_prompts(run, corpus.seen_keys() if (corpus := run.corpus) else set()) if settings.path else []
    prompts, validation = _evaluation_prompts(run, unseen), _corpus_prompts(run, VALIDATION, settings.selection_rows)
    untimed_because = None if settings.timed else "eval.timed is false"
    if settings.timed and run.placement.sharded_over:
        untimed_because = "the target is sharded, and gathering its weights would flatter every drafter"
        log.info("evaluate: only acceptance is measured, because %s.", untimed_because)
    conditions = {
        "serve": config.serve,
        "target": asdict(run.source.identity()),
        "draft": run.draft and asdict(run.draft.identity()),
        "corpus": run.corpus and run.corpus.id,
        "checkpoints": [checkpoint.manifest.to_json() for steps in drafters.values() for checkpoint in steps],
        "settings": asdict(settings) | {"seed": config.seed},
        "prompts": [{"row_id": prompt.row_id, "category": prompt.category} for prompt in prompts],
        "hardware": describe_hardware(run.placement.device) | {"ranks": run.process_group.size},
        "untimed_because": untimed_because,
        "dtype": run.dtype,
        "software": describe_software(),
    }
    # Rank 0's hardware stands for all, so that they agree on whether to measure.
    kernels = run.placement.linear.name, run.placement.layer_kernel
    inputs = run.process_group.on_main(lambda: digest([conditions, [p.token_ids for p in prompts], kernels]))
    earlier = run.process_group.on_main(lambda: read_report(run))
    if reuse and earlier and earlier["inputs"] == inputs:
        log.info("evaluate: reusing %s. stage=evaluate measures again.", run.report_file)
        run.process_group.on_main(lambda: write_text(run.page_file, render_page(earlier)))
        return _present(run, earlier)

    if not drafters:
        log.info("The run has no trained drafter, so only what needs no training is measured.")
    candidates, finalists = choose_candidates(run, drafters, untimed_because is None, trial)
    workload = Workload(
        Path(settings.path).name if settings.path else "held-out",
        [prompt.token_ids for prompt in prompts],
        settings.max_new_tokens,
        run.sampling(settings),
        run.source.stop_ids,
        config.seed,
        untimed_because is None,
        run.process_group,
        config.generate.batch_size,
        [prompt.category for prompt in prompts],
    )
    # Asked first: the engine may share a device with us, and a fault in it shows before our own work.
    answers = trial.ask(workload) if trial else {}
    selection = []
    if validation and workload.is_timed:
        rows = replace(
            workload,
            dataset=VALIDATION,
            prompts=[p.token_ids for p in validation],
            categories=[p.category for p in validation],
        )
        selection = compare(run.target, finalists, rows, settings.max_loaded)
    results = compare(run.target, candidates, workload, settings.max_loaded)
    results += trial.results(answers, workload, results) if trial else []
    choice, kernel_path = recommend(selection, results), Decoder(run.target).kernel_path
    promising = _most_promising(choice, candidates, results)
    try:
        swept = _sweep(run, *promising, workload)
        inspected = inspect_drafter(run, *promising, workload)
    except Exception:
        _keep_unaudited(run, {"results": results, "validation_results": selection, **conditions})
        raise
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "recommendation": choice,
        **inspected,
        "results": results,
        "validation_results": selection,
        "sweep_results": swept,
        **conditions,
        "data": _describe_data(run),
        "num_seen_prompts": len(run.eval_prompts) - len(unseen),
        "kernel_path": kernel_path,
        "definitions": DEFINITIONS,
        "inputs": inputs,
    }
    if choice:
        choice |= {"deploy": choice["deploy"] and report["audit"]["passed"]} | how_to_serve(run, choice, drafters)
    report["advice"] = advise(report)
    run.process_group.on_main(lambda: _write_report(run, report))
    _present(run, report)
    # Opened only now, so that its background process takes no time from the decoders.
    with run.tracker("evaluate") as tracker:
        tracker.log_table("results", _TRACKED, results)


def _most_promising(
    choice: Result | None, candidates: list[Candidate], results: list[Result]
) -> tuple[Candidate, DraftShape]:
    """The recommended drafter or, without one, the most accepted checkpoint; lookup only if there is none."""
    drafted = [result for result in results if result["method"] != "plain" and result["backend"] == OWN_DECODER]
    result = choice or max(drafted, key=lambda result: (result["step"] is not None, result["accepted_length"]))
    candidate = next(candidate for candidate in candidates if is_of(result, vars(candidate)))
    return candidate, DraftShape.parse(result["draft_shape"])


def _sweep(run: Run, candidate: Candidate, shape: DraftShape, workload: Workload) -> list[Result]:
    """Its scheduled shapes come too, since the best fixed one for a single request seldom suits a batch."""
    grid = run.config.eval.batch_sizes, run.config.eval.context_lengths
    if not any(grid):
        return []
    if not workload.is_timed:
        log.warning("Nothing is timed, so batch sizes and context lengths are not swept.")
        return []
    shapes = list(dict.fromkeys([shape, *(each for each in candidate.shapes if each.is_adaptive)]))
    return run.process_group.on_main(lambda: sweep(run.target, candidate, shapes, workload, *grid))


def _keep_unaudited(run: Run, measured: dict[str, Any]) -> None:
    if run.process_group.is_main:
        path = run.folder / _ARCHIVE / f"unaudited-{digest(measured)}.json"
        write_json(path, measured | {"format_version": FORMAT_VERSION})
        log.warning(
            "The sweep or the audit did not finish, so there is no report. The measurements are kept in %s.", path
        )


def _describe_data(run: Run) -> dict[str, Any] | None:
    if not (corpus := run.corpus):
        return None
    splits = {name: asdict(counts) for name, counts in corpus.manifest.splits.items()}
    return {"splits": splits} | asdict(corpus.manifest.reading)


def _present(run: Run, report: dict[str, Any]) -> None:
    for piece in report["advice"]:
        if piece["kind"] == BEYOND_TRAINING:
            log.warning("%s", piece["text"])
    run.show(render(report))
    log.info("evaluate: open %s. %s beside it has every figure.", run.page_file, run.report_file.name)


def read_report(run: Run) -> dict[str, Any] | None:
    return read_versioned(run.report_file, FORMAT_VERSION) if run.report_file.exists() else None


def _write_report(run: Run, report: dict[str, Any]) -> None:
    """The jobs of a sweep take turns, and each keeps the report before its own."""
    with run.lock("report") as lock:
        lock.acquire(write=True, wait=True)
        if earlier := read_report(run):
            archived = run.folder / _ARCHIVE / f"report-{digest(earlier)}.json"
            write_json(archived, earlier)
            log.info("The earlier report is kept as %s.", archived)
        write_json(run.report_file, report)
        write_text(run.page_file, render_page(report))


def _corpus_prompts(run: Run, split: str, count: int | None) -> list[Prompt]:
    rows = corpus.examples(split) if (corpus := run.corpus) else ()
    prompts = [Prompt(row.row_id, row.category, row.prompt_ids, row.prompt_key) for row in rows]
    return spread_over_categories(_distinct(prompts), count)


def _distinct(prompts: Sequence[Prompt]) -> list[Prompt]:
    """A repeated prompt would narrow the intervals without adding evidence."""
    return list({prompt.key: prompt for prompt in prompts}.values())


def unseen_prompts(run: Run, seen_keys: set[str]) -> list[Prompt]:
    unseen = [prompt for prompt in run.eval_prompts if prompt.key not in seen_keys]
    require(unseen, f"Every prompt of {run.config.eval.path} is a training or validation row. Give eval.path others.")
    return unseen


def _evaluation_prompts(run: Run, unseen: list[Prompt]) -> list[Prompt]:
    settings = run.config.eval
    if not settings.path:
        return _corpus_prompts(run, TEST, settings.max_rows)
    if num_seen := len(run.eval_prompts) - len(unseen):
        log.warning("%d prompt(s) of %s are training or validation rows, and are left out.", num_seen, settings.path)
    return spread_over_categories(_distinct(unseen), settings.max_rows)

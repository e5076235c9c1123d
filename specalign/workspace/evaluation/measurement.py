"""Measures a run's drafters, and builds the report: compare, recommend, sweep, audit, advise."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specalign.data.prompts import Prompt
from specalign.data.splits import VALIDATION
from specalign.decoding.loop import Decoder
from specalign.decoding.shapes import DraftShape
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.audit import Audit
from specalign.evaluation.comparison import compare
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.evaluation.report.advice import advise
from specalign.evaluation.report.definitions import DEFINITIONS
from specalign.evaluation.report.forecast import make_forecasts
from specalign.evaluation.report.recommendation import most_promising, recommend
from specalign.evaluation.report.refresh import Refresh, judge_refresh
from specalign.evaluation.report.schema import Conditions, DataSummary, Recommendation, Report
from specalign.evaluation.report.variants import compare_variants
from specalign.evaluation.results import DrafterWithShape, Result, SweepResult
from specalign.evaluation.sweep import sweep
from specalign.evaluation.workload import Candidate, Workload
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.workspace.evaluation.audit import audit_candidate
from specalign.workspace.evaluation.candidates import choose_candidates
from specalign.workspace.evaluation.prompts import EvalPrompts, find_new_traffic
from specalign.workspace.evaluation.reports import save_unaudited
from specalign.workspace.run import Run
from specalign.workspace.serve_command import how_to_serve

log = logging.getLogger(__name__)


def measure(
    run: Run,
    drafters: dict[str, list[StoredDrafter]],
    prompts: EvalPrompts,
    conditions: Conditions,
    inputs: str,
    engine: EngineBenchmark | None,
) -> Report:
    """Runs the whole evaluation, on every rank. `inputs` is the digest to store in the report."""
    settings = run.config.eval
    if not drafters:
        log.info("The run has no trained drafter, so only what needs no training is measured.")
    candidates = choose_candidates(run, drafters, conditions.is_timed, engine)
    workload = make_workload(run, dataset_name(run), prompts.evaluation, conditions.is_timed)

    # The engine goes first: it may share a device with us, and a fault in it then shows before any other work.
    engine_answers = engine.collect_answers(workload) if engine else None

    validation_results: list[Result] = []
    if prompts.validation and conditions.is_timed:
        validation = make_workload(run, VALIDATION, prompts.validation, is_timed=True)
        validation_results = compare(run.target, candidates.recommendable, validation, settings.max_loaded)

    results = compare(run.target, candidates.measured, workload, settings.max_loaded)
    if engine and engine_answers:
        results += engine.results(engine_answers, workload, specalign_plain=results[0])

    recommendation = recommend(validation_results, results)
    kernel_path = _kernel_path(run, candidates.measured)

    # Only one drafter is swept and audited.
    promising = most_promising(recommendation, results)
    candidate = next(other for other in candidates.measured if promising.is_same_drafter(other.drafter_id))
    shape = DraftShape.parse(promising.draft_shape)
    try:
        refresh = _check_refresh(run, drafters, candidates.measured, workload, prompts, results, promising)
        sweep_results = _sweep(run, candidate, shape, workload)
        audited = audit_candidate(run, candidate, shape, workload)
    except Exception:
        if run.process_group.is_main:
            save_unaudited(run, conditions, results, validation_results)
        raise

    report = Report(
        **vars(conditions),
        recommendation=with_serving(run, recommendation, drafters, audited.audit),
        results=results,
        validation_results=validation_results,
        sweep_results=sweep_results,
        refresh=refresh,
        audit=audited.audit,
        round_milliseconds=audited.inspection.round_milliseconds,
        samples=audited.inspection.samples,
        data=summarise_data(run),
        num_seen_prompts=prompts.num_seen,
        kernel_path=kernel_path,
        definitions=DEFINITIONS,
        inputs=inputs,
    )
    return with_conclusions(report)


def with_conclusions(report: Report) -> Report:
    """Adds what follows from the report's figures: the forecasts, the comparison by settings, and the advice."""
    variants = compare_variants(report.checkpoints, report.compared_results, report.validation_results)
    report = replace(report, forecasts=make_forecasts(report.checkpoints), variants=variants)
    return replace(report, advice=advise(report))


def _check_refresh(
    run: Run,
    drafters: dict[str, list[StoredDrafter]],
    candidates: Sequence[Candidate],
    workload: Workload,
    prompts: EvalPrompts,
    results: Sequence[Result],
    promising: DrafterWithShape,
) -> Refresh | None:
    """Measures a trained drafter on its own test rows too, if the evaluation prompts are new to its corpus."""
    traffic = find_new_traffic(run, drafters, prompts, promising.name)
    if traffic is None:
        return None

    manifest = traffic.checkpoint.manifest
    on_new = next(result for result in results if result.is_same_drafter(manifest))
    candidate = next(other for other in candidates if other.drafter_id.is_same_drafter(manifest))
    chain_only = replace(
        candidate, shapes=candidate.shapes[:1], untrained=None, is_replayed=workload.sampling.is_greedy
    )

    own = make_workload(run, "its own test rows", traffic.own_prompts, is_timed=False)
    on_own = compare(run.target, [chain_only], own, max_loaded=1)[-1]
    return judge_refresh(on_new, [on_new.per_prompt[index] for index in traffic.new_indices], on_own.per_prompt)


def with_serving(
    run: Run, recommendation: Recommendation | None, drafters: dict[str, list[StoredDrafter]], audit: Audit
) -> Recommendation | None:
    """Adds the serve command to a recommendation, which stands only if the audit passed."""
    if recommendation is None:
        return None
    serving = how_to_serve(run, recommendation, drafters)
    return replace(
        recommendation,
        deploy=recommendation.deploy and audit.passed,
        serve_command=serving.command,
        serve_note=serving.note,
    )


def dataset_name(run: Run) -> str:
    path = run.config.eval.path
    return Path(path).name if path else "held-out"


def make_workload(run: Run, dataset: str, prompts: Sequence[Prompt], is_timed: bool) -> Workload:
    config = run.config
    return Workload(
        dataset=dataset,
        prompts=[prompt.token_ids for prompt in prompts],
        categories=[prompt.category for prompt in prompts],
        max_new_tokens=config.eval.max_new_tokens,
        sampling=run.sampling(config.eval),
        stop_ids=run.source.stop_ids,
        seed=config.seed,
        is_timed=is_timed,
        process_group=run.process_group,
        replay_batch_size=config.generate.batch_size or CPU_BATCH_SIZE,
    )


def _sweep(run: Run, candidate: Candidate, shape: DraftShape, workload: Workload) -> list[SweepResult]:
    """Sweeps `eval.batch_sizes` and `eval.context_lengths` on rank 0, if either is given."""
    batch_sizes = run.config.eval.batch_sizes
    context_lengths = run.config.eval.context_lengths
    if not batch_sizes and not context_lengths:
        return []
    if not workload.is_timed:
        log.warning("Nothing is timed, so batch sizes and context lengths are not swept.")
        return []

    # The adaptive shapes are swept too, since the best fixed shape for one request seldom suits a batch.
    adaptive_shapes = [other for other in candidate.shapes if other.is_adaptive]
    shapes = list(dict.fromkeys([shape, *adaptive_shapes]))
    return run.process_group.on_main(
        lambda: sweep(run.target, candidate, shapes, workload, batch_sizes, context_lengths)
    )


def summarise_data(run: Run) -> DataSummary | None:
    corpus = run.corpus
    if not corpus:
        return None
    manifest = corpus.manifest
    return DataSummary(
        splits=manifest.splits,
        synthetic_rows=manifest.num_synthetic_rows,
        model_written=manifest.model_written,
        **vars(manifest.reading),
    )


def _kernel_path(run: Run, candidates: Sequence[Candidate]) -> dict[str, str]:
    methods = [get_method(candidate.method) for candidate in candidates if candidate.method != "lookup"]
    drafter_path = run.target.placement.drafter_path_given(
        [method.compression_unsupported_reason for method in methods]
    )
    return Decoder(run.target).kernel_path | {"drafters": str(drafter_path)}

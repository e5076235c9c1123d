"""stage=evaluate: chooses on the validation rows, and reports on the evaluation prompts."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from specalign.data.prompts import Prompt, spread_over_categories
from specalign.data.splits import TEST, VALIDATION
from specalign.decoding.loop import Decoder
from specalign.decoding.shapes import DraftShape
from specalign.drafters.lookup import LookupProposer
from specalign.drafters.stored import StoredDrafter
from specalign.errors import require
from specalign.evaluation.comparison import Entrant, Workload, compare
from specalign.evaluation.figures import DEFINITIONS
from specalign.evaluation.machine import describe_hardware, describe_software
from specalign.evaluation.report import FORMAT_VERSION, recommend, render
from specalign.files import digest, read_versioned, write_json
from specalign.stages.run import Run
from specalign.training.checkpoints import best_checkpoint

log = logging.getLogger(__name__)

_TRACKED = ("name", "step", "draft_shape", "acceptance_rate", "accepted_length", "tokens_per_second", "speedup")


def evaluate(run: Run, drafters: dict[str, list[StoredDrafter]], reuse: bool) -> None:
    config, settings = run.config, run.config.eval
    prompts, validation = _evaluation_prompts(run), _corpus_prompts(run, VALIDATION, settings.selection_rows)
    untimed_because = None if settings.timed else "eval.timed is false"
    if settings.timed and run.placement.sharded_over:
        untimed_because = "the target is sharded, and gathering its weights would flatter every drafter"
        log.info("evaluate: only acceptance is measured, because %s.", untimed_because)
    conditions = {
        "target": run.source.identity(),
        "draft": run.draft and run.draft.identity(),
        "corpus": run.corpus and run.corpus.id,
        "checkpoints": [checkpoint.manifest for steps in drafters.values() for checkpoint in steps],
        "settings": asdict(settings) | {"seed": config.seed},
        "prompts": [{"row_id": prompt.row_id, "category": prompt.category} for prompt in prompts],
        "hardware": describe_hardware(run.placement.device) | {"ranks": run.world.size},
        "untimed_because": untimed_because,
        "dtype": run.dtype,
        "software": describe_software(),
    }
    # Rank 0's hardware stands for all, so that they agree on whether to measure.
    kernels = run.placement.linear.name, run.placement.layer_kernel
    inputs = run.world.on_main(lambda: digest([conditions, [p.token_ids for p in prompts], kernels]))
    earlier = run.world.on_main(lambda: read_report(run))
    if reuse and earlier and earlier["inputs"] == inputs:
        log.info("evaluate: reusing %s. stage=evaluate measures again.", run.report_file)
        run.show(render(earlier))
        return

    if not drafters:
        log.info("The run has no trained drafter, so only what needs no training is measured.")
    entrants, finalists = _entrants(run, drafters, untimed_because is None)
    workload = Workload(
        Path(settings.path).name if settings.path else "held-out",
        [prompt.token_ids for prompt in prompts],
        settings.max_new_tokens,
        run.sampling(settings),
        run.source.stop_ids,
        config.seed,
        untimed_because is None,
        run.world,
        config.generate.batch_size,
    )
    selection = []
    if validation and workload.is_timed:
        rows = replace(workload, dataset=VALIDATION, prompts=[prompt.token_ids for prompt in validation])
        selection = compare(run.target, finalists, rows, settings.max_loaded)
    results = compare(run.target, entrants, workload, settings.max_loaded)
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "recommendation": recommend(selection, results),
        "results": results,
        "validation_results": selection,
        **conditions,
        "kernel_path": Decoder(run.target).kernel_path,
        "definitions": DEFINITIONS,
        "inputs": inputs,
    }
    run.world.on_main(lambda: _write_report(run, report))
    run.show(render(report))
    log.info("evaluate: wrote %s.", run.report_file)
    # Opened only now, so that its background process takes no time from the decoders.
    with run.tracker("evaluate") as tracker:
        tracker.log_table("results", _TRACKED, results)


def read_report(run: Run) -> dict[str, Any] | None:
    return read_versioned(run.report_file, FORMAT_VERSION) if run.report_file.exists() else None


def _write_report(run: Run, report: dict[str, Any]) -> None:
    """The jobs of a sweep take turns, and each keeps the report before its own."""
    with run.lock("report") as lock:
        lock.acquire(write=True, wait=True)
        if earlier := read_report(run):
            archived = run.folder / "earlier-reports" / f"report-{digest(earlier)}.json"
            write_json(archived, earlier)
            log.info("The earlier report is kept as %s.", archived)
        write_json(run.report_file, report)


def _entrants(
    run: Run, drafters: dict[str, list[StoredDrafter]], is_timed: bool
) -> tuple[list[Entrant], list[Entrant]]:
    """All that is measured, and the part of it that may be recommended: those try every shape, and are timed."""
    chain, replays = DraftShape.chain(run.config.eval.chain_length), run.config.eval.replay
    finalist = partial(Entrant, is_replayed=replays and not is_timed)
    shapes = [chain, *map(DraftShape.parse, run.config.eval.shapes)]
    if drafters and any(shape.is_tree for shape in shapes) and run.target.tree_obstacle:
        log.warning("Only chains are measured for this target: %s.", run.target.tree_obstacle)
        shapes = [shape for shape in shapes if not shape.is_tree]
    entrants, untrained = [finalist("lookup", "lookup", None, LookupProposer, shapes)], {}
    if run.draft:
        draft = StoredDrafter.open(run.draft.adapter or run.draft.folder)
        untrained[run.draft.fingerprint] = finalist(draft.method, draft.method, 0, draft.load, shapes)
    entrants += untrained.values()
    finalists = list(entrants)
    for checkpoints in drafters.values():
        for stored in checkpoints:
            origin = untrained.get(stored.manifest["draft"]["fingerprint"]) if stored.manifest["draft"] else None
            identity = stored.name, stored.method, stored.step, stored.load
            if stored is best_checkpoint(checkpoints):
                finalists.append(finalist(*identity, shapes, origin))
                entrants.append(finalists[-1])
            else:
                entrants.append(Entrant(*identity, [chain], origin, replays))
    return entrants, finalists


def _corpus_prompts(run: Run, split: str, count: int | None) -> list[Prompt]:
    rows = corpus.rows(split) if (corpus := run.corpus) else ()
    prompts = [Prompt(row.row_id, row.category, row.prompt_ids, row.prompt_key) for row in rows]
    return spread_over_categories(_distinct(prompts), count)


def _distinct(prompts: Sequence[Prompt]) -> list[Prompt]:
    """A repeated prompt would narrow the intervals without adding evidence."""
    return list({prompt.key: prompt for prompt in prompts}.values())


def unseen_prompts(run: Run, seen_keys: set[str]) -> list[Prompt]:
    unseen = [prompt for prompt in run.eval_prompts if prompt.key not in seen_keys]
    require(unseen, f"Every prompt of {run.config.eval.path} is a training or validation row. Give eval.path others.")
    return unseen


def _evaluation_prompts(run: Run) -> list[Prompt]:
    settings = run.config.eval
    if not settings.path:
        return _corpus_prompts(run, TEST, settings.max_rows)
    unseen = unseen_prompts(run, corpus.seen_keys() if (corpus := run.corpus) else set())
    if num_seen := len(run.eval_prompts) - len(unseen):
        log.warning("%d prompt(s) of %s are training or validation rows, and are left out.", num_seen, settings.path)
    return spread_over_categories(_distinct(unseen), settings.max_rows)

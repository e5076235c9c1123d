"""Acceptance on every evaluation prompt, and speed on a few of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from specalign.cli.compose import build_config
from specalign.data.prompts import spread_over_categories
from specalign.data.splits import VALIDATION
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.dspark.config import CALIBRATION
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.comparison import Candidate, Workload, compare
from specalign.evaluation.figures import figures, without_times
from specalign.evaluation.replay import Recording
from specalign.evaluation.timing import benchmark_interleaved
from specalign.stages.evaluate import unseen_prompts
from specalign.training.checkpoints import best_checkpoint, find_checkpoints
from specalign.workspace.run import Run

TREE, CHAIN = DraftShape.parse("tree:8x4"), DraftShape.chain(3)
Results = list[dict[str, Any]]


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def open_run(folder: Path, *overrides: str) -> Run:
    return Run(build_config([f"run_dir={folder}", "stage=evaluate", "tracker=none", *overrides])[0])


def best_checkpoints(folder: Path) -> dict[str, StoredDrafter]:
    return {name: best_checkpoint(steps) for name, steps in find_checkpoints(folder / "checkpoints").items()}


def prompts_of(folder: Path, path: Path, count: int) -> list[list[int]]:
    run = open_run(folder, f"eval.path={path}")
    return [prompt.token_ids for prompt in spread_over_categories(unseen_prompts(run, run.corpus.seen_keys()), count)]


def acceptance(
    folder: Path, sets: dict[str, list[list[int]]], length: int, temperature: float, drafters: dict[str, StoredDrafter]
) -> Results:
    """Drafts along one answer of the target's to each prompt.

    That is exact for a tree at any temperature, since a node is accepted just when the target samples its token. A
    sampled chain has another rule, so chains are replayed only when greedy.
    """
    run = open_run(folder)
    proposers, results = {name: stored.load(run.target) for name, stored in drafters.items()}, []
    for dataset, prompts in sets.items():
        recording = Recording(
            run.target, prompts, length, SamplingParams(temperature), run.source.stop_ids, 32, run.process_group
        )
        recording.include([layer_id for proposer in proposers.values() for layer_id in proposer.aux_layer_ids])
        for name, proposer in proposers.items():
            wants_chain = not proposer.drafts_trees or CALIBRATION in drafters[name].config
            for shape in [TREE] * proposer.drafts_trees + [CHAIN] * (wants_chain and not temperature):
                outputs = recording.replay(proposer, shape)
                label = {"name": name, "dataset": dataset, "temperature": temperature, "draft_shape": str(shape)}
                results.append(label | without_times(figures(outputs, outputs, False)))
    return results


def against_untrained(folder: Path, sets: dict[str, list[list[int]]], length: int, shape: DraftShape) -> Results:
    """The distilled draft's speedup is over its own step 0, with which it takes turns."""
    run, results = open_run(folder), []
    drafts = StoredDrafter.open(run.draft.folder), best_checkpoints(folder)["distill"]
    decoders = [Decoder(run.target, stored.load(run.target), shape) for stored in drafts]
    for dataset, prompts in sets.items():
        outputs = benchmark_interleaved(decoders, prompts, length, SamplingParams(), run.source.stop_ids, 0, dataset)
        for name, own in zip(("step 0", "distill"), outputs, strict=True):
            label = {"name": name, "dataset": dataset, "temperature": 0.0, "draft_shape": str(shape)}
            results.append(label | figures(own, outputs[0], True))
    return results


def speed(
    folder: Path, shapes: dict[str, Sequence[str]], sets: dict[str, list[list[int]]], length: int, num_rows: int
) -> Results:
    """Each drafter takes the shape that is fastest on `num_rows` greedy validation rows, at both temperatures."""
    run, drafters = open_run(folder), best_checkpoints(folder)
    candidates = [
        Candidate(
            name, drafters[name].method, drafters[name].step, drafters[name].load, list(map(DraftShape.parse, own))
        )
        for name, own in shapes.items()
    ]
    rows = [row.prompt_ids for row in run.corpus.examples(VALIDATION)][:num_rows]
    workload = Workload(VALIDATION, rows, length, SamplingParams(), run.source.stop_ids, 0)
    results = compare(run.target, [candidate for candidate in candidates if len(candidate.shapes) > 1], workload, 8)
    for index, candidate in enumerate(candidates):
        if tried := [result for result in results if result["name"] == candidate.name]:
            best = DraftShape.parse(max(tried, key=lambda result: result["speedup"])["draft_shape"])
            candidates[index] = replace(candidate, shapes=[best])
    for temperature in (0.0, 1.0):
        for dataset, prompts in sets.items():
            timed = replace(workload, dataset=dataset, prompts=prompts, sampling=SamplingParams(temperature))
            results += compare(run.target, candidates, timed, 8)
    return results

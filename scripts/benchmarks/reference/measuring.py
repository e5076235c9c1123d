"""Measures acceptance on every evaluation prompt, and speed on a few of them."""

from dataclasses import replace
from pathlib import Path

import recipes
import torch

from specalign.cli.compose import compose_command
from specalign.data.corpus import Corpus
from specalign.data.prompts import spread_over_categories
from specalign.data.splits import VALIDATION
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.dspark.config import CALIBRATION
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.comparison import compare
from specalign.evaluation.figures import result_from_outputs, without_times
from specalign.evaluation.replay import Recording
from specalign.evaluation.results import Result, Setup, fastest_first
from specalign.evaluation.timing import benchmark_interleaved
from specalign.evaluation.workload import Candidate, Workload
from specalign.training.checkpoints import best_checkpoint, find_checkpoints
from specalign.workspace.evaluation.prompts import unseen_prompts
from specalign.workspace.run import Run

TREE = DraftShape.parse("tree:8x4")
CHAIN = DraftShape.chain(3)

_RECORDING_BATCH_SIZE = 32
_MAX_LOADED = 8  # drafters in memory at once

PromptSets = dict[str, list[list[int]]]  # the token ids of each prompt, by the name of its data set


def set_num_threads(count: int) -> None:
    """Sets PyTorch's thread count in a worker process."""
    torch.set_num_threads(count)


def open_run(run_dir: Path, *overrides: str) -> Run:
    """Opens a run with its remembered settings, as `stage=evaluate` would."""
    config = compose_command([f"run_dir={run_dir}", "stage=evaluate", "tracker=none", *overrides]).config
    return Run(config)


def _corpus_of(run: Run) -> Corpus:
    corpus = run.corpus
    assert corpus is not None  # every part generates its corpus before it measures
    return corpus


def best_checkpoints(run_dir: Path) -> dict[str, StoredDrafter]:
    """Returns each drafter's checkpoint with the highest accepted length on the validation split."""
    return {name: best_checkpoint(steps) for name, steps in find_checkpoints(run_dir / "checkpoints").items()}


def read_unseen_prompts(run_dir: Path, path: Path, count: int) -> list[list[int]]:
    """Reads `count` prompts of a file, leaving out those that the run has trained or validated on."""
    run = open_run(run_dir, f"eval.path={path}")
    unseen = unseen_prompts(run, _corpus_of(run).seen_among(run.eval_keys))
    return [prompt.token_ids for prompt in spread_over_categories(unseen, count)]


def measure_acceptance(
    run_dir: Path, sets: PromptSets, temperature: float, drafters: dict[str, StoredDrafter]
) -> list[Result]:
    """Replays each drafter along the target's recorded answers, one for each prompt, as an engine would run it."""
    run = open_run(run_dir, "draft.compress=false")
    proposers = {name: stored.load(run.target) for name, stored in drafters.items()}
    return _replay(run, sets, temperature, drafters, proposers)


def measure_compression(run_dir: Path, sets: PromptSets) -> list[Result]:
    """Replays each drafter greedily as it is stored, and compressed as specalign's decoder runs it on a CPU."""
    run = open_run(run_dir)
    drafters = {}
    proposers = {}
    for name, stored in best_checkpoints(run_dir).items():
        for label, is_compressed in {name: False, f"{name}, compressed": True}.items():
            run.target.placement = replace(run.target.placement, compresses_drafters=is_compressed)
            drafters[label] = stored
            proposers[label] = stored.load(run.target)
    return _replay(run, sets, temperature=0.0, drafters=drafters, proposers=proposers)


def _replay(
    run: Run, sets: PromptSets, temperature: float, drafters: dict[str, StoredDrafter], proposers: dict[str, Proposer]
) -> list[Result]:
    results = []
    for dataset, prompts in sets.items():
        recording = Recording(
            run.target,
            prompts,
            max_new_tokens=recipes.NUM_NEW_TOKENS,
            sampling=SamplingParams(temperature),
            stop_ids=run.source.stop_ids,
            batch_size=_RECORDING_BATCH_SIZE,
            process_group=run.process_group,
        )
        recording.include([layer_id for proposer in proposers.values() for layer_id in proposer.aux_layer_ids])

        for name, proposer in proposers.items():
            for shape in _shapes_to_replay(drafters[name], proposer, temperature):
                outputs = recording.replay(proposer, shape)
                setup = _setup(name, drafters[name], shape, dataset, temperature)
                results.append(without_times(result_from_outputs(setup, outputs, outputs, is_greedy=False)))
    return results


def _shapes_to_replay(stored: StoredDrafter, proposer: Proposer, temperature: float) -> list[DraftShape]:
    """Chooses a tree where the drafter has one, and a chain where it has none or its calibration is measured.

    A replay is exact for a tree at any temperature, since a node is accepted just when the target samples its token.
    A sampled chain goes through rejection sampling instead, so chains are replayed only when greedy.
    """
    shapes = [TREE] if proposer.drafts_trees else []
    wants_chain = not proposer.drafts_trees or CALIBRATION in stored.config
    if wants_chain and temperature == 0:
        shapes.append(CHAIN)
    return shapes


def measure_against_untrained(run_dir: Path, sets: PromptSets, shape: DraftShape) -> list[Result]:
    """Times the distilled draft model against its own step 0, which takes the place of plain decoding."""
    run = open_run(run_dir)
    assert run.draft is not None  # the run remembers the draft model that it distilled
    drafters = {"step 0": StoredDrafter.open(run.draft.folder), "distill": best_checkpoints(run_dir)["distill"]}
    decoders = [Decoder(run.target, stored.load(run.target), shape) for stored in drafters.values()]

    results = []
    for dataset, prompts in sets.items():
        outputs_by_decoder = benchmark_interleaved(
            decoders, prompts, recipes.NUM_NEW_TOKENS, SamplingParams(), run.source.stop_ids, seed=0, title=dataset
        )
        for (name, stored), outputs in zip(drafters.items(), outputs_by_decoder, strict=True):
            setup = _setup(name, stored, shape, dataset, temperature=0.0)
            results.append(result_from_outputs(setup, outputs, plain=outputs_by_decoder[0], is_greedy=True))
    return results


def measure_speed(run_dir: Path, sets: PromptSets, temperatures: list[float]) -> list[Result]:
    """Times each drafter at each temperature, at the shape that is fastest on a few greedy validation prompts."""
    run = open_run(run_dir)
    drafters = best_checkpoints(run_dir)
    shapes = [DraftShape.parse(shape) for shape in recipes.CANDIDATE_SHAPES]
    candidates = [Candidate(name, stored.method, stored.step, stored.load, shapes) for name, stored in drafters.items()]

    validation_prompts = [example.prompt_ids for example in _corpus_of(run).examples(VALIDATION)]
    validation = Workload(
        dataset=VALIDATION,
        prompts=validation_prompts[: recipes.NUM_VALIDATION_PROMPTS],
        max_new_tokens=recipes.NUM_NEW_TOKENS,
        sampling=SamplingParams(),
        stop_ids=run.source.stop_ids,
        seed=0,
    )
    results = compare(run.target, candidates, validation, _MAX_LOADED)

    # Keep only the fastest shape of each candidate.
    for index, candidate in enumerate(candidates):
        ranked = fastest_first([result for result in results if result.name == candidate.name])
        candidates[index] = replace(candidate, shapes=[DraftShape.parse(ranked[0].draft_shape)])

    for temperature in temperatures:
        for dataset, prompts in sets.items():
            workload = replace(validation, dataset=dataset, prompts=prompts, sampling=SamplingParams(temperature))
            results += compare(run.target, candidates, workload, _MAX_LOADED)
    return results


def _setup(name: str, stored: StoredDrafter, shape: DraftShape, dataset: str, temperature: float) -> Setup:
    return Setup(
        name=name,
        method=stored.method,
        step=stored.step,
        draft_shape=str(shape),
        dataset=dataset,
        temperature=temperature,
    )

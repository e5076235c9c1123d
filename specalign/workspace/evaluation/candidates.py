"""Chooses which drafters `stage=evaluate` measures, and at which draft shapes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.registry import OWN_DECODER
from specalign.engines.support import Support, Supported
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.evaluation.workload import Candidate
from specalign.training.checkpoints import best_checkpoint
from specalign.utils.errors import require
from specalign.workspace.run import Run
from specalign.workspace.serving import serving_support

log = logging.getLogger(__name__)


@dataclass
class Candidates:
    """The drafters to measure, and those of them that may be recommended."""

    measured: list[Candidate] = field(default_factory=list)
    recommendable: list[Candidate] = field(default_factory=list)

    def add(self, candidate: Candidate, is_recommendable: bool) -> None:
        self.measured.append(candidate)
        if is_recommendable:
            self.recommendable.append(candidate)


def choose_candidates(
    run: Run, drafters: dict[str, list[StoredDrafter]], is_timed: bool, engine: EngineBenchmark | None
) -> Candidates:
    """Lists prompt lookup, the untrained draft model, and every checkpoint of `drafters`.

    A drafter's best checkpoint is measured at every shape, and may be recommended. Its other checkpoints are measured
    at one chain, and `eval.replay` replays them. In a run that times nothing, it replays every candidate.
    """
    replay = run.config.eval.replay
    replay_all = replay and not is_timed
    shapes = _shapes_to_measure(run, drafters, is_timed)
    candidates = Candidates()

    # Each engine's n-gram drafter follows another rule, so for an engine our prompt lookup is only a baseline.
    lookup = Candidate(
        name="lookup",
        method="lookup",
        step=None,
        load=lambda _: LookupProposer(),
        shapes=list(dict.fromkeys(replace(shape, adds_lookup=False) for shape in _chains(shapes))),
        is_replayed=replay_all,
    )
    candidates.add(lookup, is_recommendable=run.config.serve == OWN_DECODER)

    untrained_by_fingerprint = {}
    if run.draft:
        draft = StoredDrafter.open(run.draft.adapter or run.draft.folder)
        untrained = Candidate(
            name=draft.method,
            method=draft.method,
            step=0,
            load=draft.load,
            shapes=_chains(shapes),
            is_replayed=replay_all,
        )
        candidates.add(untrained, is_recommendable=isinstance(serving_support(run, draft), Supported))
        untrained_by_fingerprint[run.draft.fingerprint] = untrained

    served_checkpoint = _served_checkpoint(drafters, engine.export) if engine else None
    for checkpoints in drafters.values():
        servable_shapes = _servable_shapes(shapes, serving_support(run, checkpoints[-1]))
        best = best_checkpoint(checkpoints)
        start = None
        for checkpoint in checkpoints:
            is_best = checkpoint is best
            checkpoint_shapes = servable_shapes if is_best else servable_shapes[:1]
            if engine and checkpoint is served_checkpoint:
                checkpoint_shapes = [*checkpoint_shapes, engine.shape]

            trained_from = checkpoint.manifest.draft
            candidate = Candidate(
                name=checkpoint.name,
                method=checkpoint.method,
                step=checkpoint.step,
                load=checkpoint.load,
                shapes=checkpoint_shapes,
                untrained=untrained_by_fingerprint.get(trained_from.fingerprint) if trained_from else start,
                is_replayed=replay_all if is_best else replay,
                trained_length=checkpoint.manifest.longest_row,
            )
            candidates.add(candidate, is_recommendable=is_best)
            if checkpoint.step == 0:
                start = candidate
    return candidates


def _shapes_to_measure(run: Run, drafters: dict[str, list[StoredDrafter]], is_timed: bool) -> list[DraftShape]:
    """Returns the chain at which all checkpoints are compared, and then those of `eval.shapes` that can be used."""
    shapes = run.config.evaluation_shapes
    if not is_timed:
        shapes = [shape for shape in shapes if shape.has_constant_size]
    if not set(map(DraftShape.parse, run.config.eval.shapes)) <= set(shapes):
        log.info("Only fixed shapes are measured: the others are for timed runs with serve=%s.", OWN_DECODER)

    if not drafters or not any(shape.is_tree for shape in shapes):
        return shapes

    supports = [serving_support(run, checkpoints[-1]) for checkpoints in drafters.values()]
    if not any(isinstance(support, Supported) and support.drafts_trees for support in supports):
        log.info("Only chains are measured: serve=%s runs no tree with these drafters.", run.config.serve)
        return _chains(shapes)
    if run.target.tree_unsupported_reason:
        log.warning("Only chains are measured for this target: %s.", run.target.tree_unsupported_reason)
        return _chains(shapes)
    return shapes


def _servable_shapes(shapes: list[DraftShape], support: Support) -> list[DraftShape]:
    """Returns the shapes at which the engine of `serve` can run one drafter."""
    if not isinstance(support, Supported):
        return _chains(shapes)
    if support.block:
        return [support.closest_shape(shapes[0])]  # it must draft the whole block
    return shapes if support.drafts_trees else _chains(shapes)


def _chains(shapes: Sequence[DraftShape]) -> list[DraftShape]:
    return [shape for shape in shapes if not shape.is_tree]


def _served_checkpoint(drafters: dict[str, list[StoredDrafter]], export: StoredDrafter) -> StoredDrafter:
    """Finds the checkpoint that the engine's export was made from."""
    matching = [stored for stored in drafters.get(export.name, []) if stored.manifest == export.manifest]
    require(matching, f"The checkpoint of {export.folder} is no longer in the run. Export again, and serve that.")
    return matching[0]

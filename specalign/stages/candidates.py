"""Which drafters evaluate measures, and in which shapes."""

import logging
from functools import partial

from specalign.decoding.lookup import LookupProposer
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.registry import OWN_DECODER, Supported
from specalign.evaluation.comparison import Candidate
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.training.checkpoints import best_checkpoint
from specalign.utils.errors import require
from specalign.workspace.run import Run
from specalign.workspace.serving import route

log = logging.getLogger(__name__)


def choose_candidates(
    run: Run, drafters: dict[str, list[StoredDrafter]], is_timed: bool, trial: EngineBenchmark | None
) -> tuple[list[Candidate], list[Candidate]]:
    """All that is measured, and the part of it that may be recommended: those try every shape, and are timed."""
    replays, shapes = run.config.eval.replay, _shapes(run, drafters, is_timed)
    finalist, chains = partial(Candidate, is_replayed=replays and not is_timed), [s for s in shapes if not s.is_tree]
    candidates, untrained = [finalist("lookup", "lookup", None, LookupProposer, chains)], {}
    # Each engine's n-gram drafter follows another rule, so there ours is only a baseline.
    finalists = list(candidates) if run.config.serve == OWN_DECODER else []
    if run.draft:
        draft = StoredDrafter.open(run.draft.adapter or run.draft.folder)
        candidates.append(finalist(draft.method, draft.method, 0, draft.load, chains))
        untrained[run.draft.fingerprint] = candidates[-1]
        finalists += candidates[-1:] if isinstance(route(run, draft), Supported) else []
    served = _served_checkpoint(drafters, trial) if trial else None
    for checkpoints in drafters.values():
        found = route(run, checkpoints[-1])
        runnable = shapes if isinstance(found, Supported) and found.drafts_trees else chains
        if isinstance(found, Supported) and found.block:
            runnable = [found.fit(chains[0])]
        for stored in checkpoints:
            origin = untrained.get(stored.manifest.draft.fingerprint) if stored.manifest.draft else None
            identity = stored.name, stored.method, stored.step, stored.load
            length = stored.manifest.longest_row
            beside_engine = [trial.shape] if trial and stored is served else []
            if stored is best_checkpoint(checkpoints):
                finalists.append(finalist(*identity, runnable + beside_engine, origin, trained_length=length))
                candidates.append(finalists[-1])
            else:
                candidates.append(Candidate(*identity, runnable[:1] + beside_engine, origin, replays, length))
    return candidates, finalists


def _shapes(run: Run, drafters: dict[str, list[StoredDrafter]], is_timed: bool) -> list[DraftShape]:
    """The first is the chain at which all checkpoints are compared."""
    shapes = [DraftShape.chain(run.config.eval.chain_length), *map(DraftShape.parse, run.config.eval.shapes)]
    if not (is_timed and run.config.serve == OWN_DECODER) and not all(shape.is_fixed for shape in shapes):
        log.info("Only fixed shapes are measured: the others are for timed runs with serve=%s.", OWN_DECODER)
        shapes = [shape for shape in shapes if shape.is_fixed]
    if not drafters or not any(shape.is_tree for shape in shapes):
        return shapes
    routes = [route(run, checkpoints[-1]) for checkpoints in drafters.values()]
    if not any(isinstance(found, Supported) and found.drafts_trees for found in routes):
        log.info("Only chains are measured: serve=%s runs no tree with these drafters.", run.config.serve)
    elif run.target.tree_unsupported_reason:
        log.warning("Only chains are measured for this target: %s.", run.target.tree_unsupported_reason)
    else:
        return shapes
    return [shape for shape in shapes if not shape.is_tree]


def _served_checkpoint(drafters: dict[str, list[StoredDrafter]], trial: EngineBenchmark) -> StoredDrafter:
    export = trial.export
    found = [stored for stored in drafters.get(export.name, ()) if export.manifest == stored.manifest]
    require(found, f"The checkpoint of {export.folder} is no longer in the run. Export again, and serve that.")
    return found[0]

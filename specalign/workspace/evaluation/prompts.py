"""Chooses the prompts that `stage=evaluate` decodes."""

import bisect
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.data.prompts import Prompt, spread_over_categories
from specalign.data.splits import TEST, VALIDATION
from specalign.drafters.stored import StoredDrafter
from specalign.training.checkpoints import best_checkpoint
from specalign.utils.errors import require
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalPrompts:
    """The two sets of prompts of an evaluation."""

    evaluation: list[Prompt]  # the report's figures are measured on these
    validation: list[Prompt]  # the recommendation is chosen on these; empty without a corpus
    num_seen: int  # prompts of eval.path that were left out, as training or validation examples


def choose_prompts(run: Run) -> EvalPrompts:
    """Takes the evaluation prompts from `eval.path` or, without one, from the corpus's test split."""
    settings = run.config.eval
    if settings.path:
        corpus = run.corpus
        available = unseen_prompts(run, corpus.seen_among(run.eval_keys) if corpus else set())
        num_seen = len(run.eval_prompts) - len(available)
    else:
        available = corpus_prompts(run, TEST)
        num_seen = 0

    if num_seen:
        log.warning("%d prompt(s) of %s are training or validation rows, and are left out.", num_seen, settings.path)
    return EvalPrompts(
        evaluation=_select(available, settings.max_rows),
        validation=_select(corpus_prompts(run, VALIDATION), settings.selection_rows),
        num_seen=num_seen,
    )


@dataclass(frozen=True)
class NewTraffic:
    """Sets the evaluation prompts that came after a drafter's corpus against that corpus's own test rows."""

    checkpoint: StoredDrafter
    new_indices: list[int]  # into the evaluation prompts
    own_prompts: list[Prompt]
    end_row_id: float  # the drafter's corpus had the rows with lower ids


def find_new_traffic(
    run: Run, drafters: dict[str, list[StoredDrafter]], prompts: EvalPrompts, preferred_name: str
) -> NewTraffic | None:
    """Looks at the preferred drafter if it was trained here, and otherwise at the best that was."""
    corpus = run.corpus
    trained = [best_checkpoint(checkpoints) for checkpoints in drafters.values() if checkpoints[-1].manifest.corpus]
    if not corpus or not trained:
        return None
    checkpoint = max(trained, key=lambda stored: (stored.name == preferred_name, stored.manifest.selection_key))

    ends = {earlier.id: earlier.end_row_id for earlier in corpus.manifest.grown_from}
    end_row_id = ends.get(str(checkpoint.manifest.corpus), math.inf)
    own = [prompt for prompt in corpus_prompts(run, TEST) if prompt.row_id < end_row_id]

    own_keys = {prompt.key for prompt in own}
    new_indices = [index for index, prompt in enumerate(prompts.evaluation) if prompt.key not in own_keys]
    if not (own and new_indices):
        return None
    return NewTraffic(checkpoint, new_indices, _select(own, run.config.eval.max_rows), end_row_id)


def unseen_prompts(run: Run, seen_keys: set[str]) -> list[Prompt]:
    """Returns the prompts of `eval.path` that are no training or validation example. There must be at least one."""
    unseen = [prompt for prompt in run.eval_prompts if prompt.key not in seen_keys]
    require(unseen, f"Every prompt of {run.config.eval.path} is a training or validation row. Give eval.path others.")
    return unseen


def corpus_prompts(run: Run, split: str) -> list[Prompt]:
    """Returns the prompts of a held-out split, or none without a corpus."""
    corpus = run.corpus
    if not corpus:
        return []
    prompts = [
        Prompt(row_id=example.row_id, category=example.category, token_ids=example.prompt_ids, key=example.prompt_key)
        for example in corpus.held_out(split)
    ]

    # The rows that were added last come first, as they are most like today's traffic.
    boundaries = [earlier.end_row_id for earlier in corpus.manifest.grown_from]
    return sorted(prompts, key=lambda prompt: -bisect.bisect_right(boundaries, prompt.row_id))


def _select(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Takes up to `count` distinct prompts. A repeated one would narrow the intervals without adding evidence."""
    distinct = {prompt.key: prompt for prompt in prompts}
    return spread_over_categories(list(distinct.values()), count)

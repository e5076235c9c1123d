"""Chooses the prompts that `stage=evaluate` decodes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from specalign.data.prompts import Prompt, spread_over_categories
from specalign.data.splits import TEST, VALIDATION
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
        available = _corpus_prompts(run, TEST)
        num_seen = 0

    if num_seen:
        log.warning("%d prompt(s) of %s are training or validation rows, and are left out.", num_seen, settings.path)
    return EvalPrompts(
        evaluation=_select(available, settings.max_rows),
        validation=_select(_corpus_prompts(run, VALIDATION), settings.selection_rows),
        num_seen=num_seen,
    )


def unseen_prompts(run: Run, seen_keys: set[str]) -> list[Prompt]:
    """Returns the prompts of `eval.path` that are no training or validation example. There must be at least one."""
    unseen = [prompt for prompt in run.eval_prompts if prompt.key not in seen_keys]
    require(unseen, f"Every prompt of {run.config.eval.path} is a training or validation row. Give eval.path others.")
    return unseen


def _corpus_prompts(run: Run, split: str) -> list[Prompt]:
    corpus = run.corpus
    if not corpus:
        return []
    return [
        Prompt(row_id=example.row_id, category=example.category, token_ids=example.prompt_ids, key=example.prompt_key)
        for example in corpus.examples(split)
    ]


def _select(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Takes up to `count` distinct prompts. A repeated one would narrow the intervals without adding evidence."""
    distinct = {prompt.key: prompt for prompt in prompts}
    return spread_over_categories(list(distinct.values()), count)

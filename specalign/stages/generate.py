"""stage=generate: has the target answer the prompts. The answers are the corpus that drafters are trained on."""

import logging
import shutil
import time
from collections.abc import Sequence

import numpy as np

from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.recipe import ChangedInput
from specalign.data.splits import MIN_GROUPS, TRAIN
from specalign.data.tokenised_prompts import TokenisedPrompts
from specalign.data.user_turn import OpenUserTurn
from specalign.drafters.registry import get_method
from specalign.generation.additions import appended_prompts, first_addition, read_given_prompts, synthetic_addition
from specalign.generation.builder import CorpusBuilder
from specalign.generation.partial_corpus import PartialCorpus
from specalign.generation.synthetic import MAX_PROMPT_TOKENS, PromptWriter
from specalign.planning.planned_run import CorpusSize, estimate_corpus_size
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.training.tracking import Tracker
from specalign.utils.errors import UserError, require
from specalign.workspace.reuse import (
    corpus_changes,
    is_new_target_for_same_tokens,
    may_only_add_rows,
    require_replaceable,
    require_same_settings,
)
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class GenerateStage:
    """Provides the corpus. The constructor decides what is reused of the one on disk, and `execute` does the work.

    The given prompts are answered first, and make or extend the corpus. The target's own prompts then extend it.
    """

    def __init__(self, run: Run, will_train: bool) -> None:
        self._run = run
        self._will_train = will_train
        self.builder: CorpusBuilder | None = None  # for the given prompts that have no answer yet
        self.kept: Corpus | None = None  # the corpus on disk, if it is reused or extended
        self._replaced: Corpus | None = None  # the corpus on disk, if a new target answers in its place
        self._given: TokenisedPrompts | None = None
        self._num_to_write = 0

        corpus = run.corpus
        folder = run.corpus_folder
        require(
            corpus or not folder.exists() or not any(folder.iterdir()),
            f"{folder} holds files but no corpus manifest. Set corpus.path to a new or empty folder.",
        )

        changes = corpus_changes(run, corpus) if corpus else []
        # In a command that only evaluates or exports, a new corpus would invalidate the checkpoints that it is about.
        if corpus and not (changes and (will_train or run.config.stage_spec.makes_only_corpus)):
            require_same_settings(run, corpus, changes)
            self.kept = corpus
            return

        if not (corpus and self._plan_extension(corpus, changes)):
            self._plan_new_corpus(corpus, changes)

        num_written = self.kept.manifest.recipe.get(inputs.SYNTHETIC_ROWS, 0) if self.kept else 0
        self._num_to_write = run.config.data.num_synthetic_rows - num_written
        if self._num_to_write:
            OpenUserTurn(run.encoder, run.source.name)  # raises if the target's template does not allow it

    @property
    def is_needed(self) -> bool:
        """Whether this command writes the corpus."""
        return self.builder is not None or self._num_to_write > 0

    @property
    def earlier_corpus_ids(self) -> list[str]:
        """The ids of the corpora whose drafters can continue on the one that this stage leaves, oldest first."""
        if self.kept:
            own_ids = self.kept.manifest.own_ids
            return [*self.kept.manifest.replaced, *(own_ids if self.is_needed else own_ids[:-1])]
        return self._replaced.manifest.own_ids if self._replaced else []

    def new_rows(self) -> CorpusSize:
        """Estimates the rows that this command adds."""
        run = self._run
        given = self.builder.prompts if self.builder else None
        num_prompts = len(given or ()) + self._num_to_write
        return estimate_corpus_size(run.config, given, num_prompts, run.context_length, MAX_PROMPT_TOKENS)

    def seen_among(self, keys: set[str]) -> set[str]:
        """Returns those of `keys` that are of training or validation prompts, once this stage has run."""
        return set().union(*(source.seen_among(keys) for source in (self.builder, self.kept) if source))

    def execute(self, aux_layer_ids: Sequence[int], reserved_bytes: float) -> None:
        """Builds what the corpus lacks. The caller holds the corpus's lock.

        `aux_layer_ids` are the layers that this command's drafters read. Their hidden states are cached, as far as
        that leaves `reserved_bytes` of disk free.
        """
        run = self._run
        if not self.is_needed:
            log.info("generate: reusing the corpus in %s.", run.corpus_folder)
            if run.process_group.is_main:
                PartialCorpus(run.corpus_folder).remove_if_finished()
            return

        # The user's own vLLM need give only the layers that this command trains on.
        if not (run.config.vllm.url and self._will_train):
            aux_layer_ids = [*aux_layer_ids, *_likely_aux_layer_ids(run)]
        if self.builder:
            answer(run, self.builder, aux_layer_ids, reserved_bytes)
        if self._num_to_write:
            self._add_synthetic_rows(aux_layer_ids, reserved_bytes)

    def _plan_extension(self, corpus: Corpus, changes: Sequence[ChangedInput]) -> bool:
        """Returns False if more has changed than that there are further prompts."""
        run = self._run
        if not may_only_add_rows(changes):
            return False

        if any(change.key == inputs.PROMPTS for change in changes):
            if not run.config.data.reads_prompts:
                return False
            self._given = read_given_prompts(run)
            addition = appended_prompts(run, self._given, corpus)
            if addition is None:
                return False
            log.info(
                "generate: %d new prompt(s) extend the corpus, whose answers and splits stay.", len(addition.prompts)
            )
            self.builder = CorpusBuilder(run, addition)

        self.kept = corpus
        return True

    def _plan_new_corpus(self, corpus: Corpus | None, changes: Sequence[ChangedInput]) -> None:
        run = self._run
        data = run.config.data
        if corpus:
            require_replaceable(run, corpus, changes)
            self._replaced = corpus if is_new_target_for_same_tokens(changes) else None
        if not data.reads_prompts:
            return

        self._given = self._given or read_given_prompts(run)
        if data.num_synthetic_rows and len(np.unique(self._given.open().first_turn_keys())) < MIN_GROUPS:
            log.warning(
                "The given prompts are too few to hold any out, so they only steer those that the target writes."
            )
            return
        addition = first_addition(run, self._given, self._replaced)
        self._replaced = addition.replaced
        self.builder = CorpusBuilder(run, addition)

    def _add_synthetic_rows(self, aux_layer_ids: Sequence[int], reserved_bytes: float) -> None:
        run = self._run
        base = run.corpus if self.kept or self.builder else None
        unanswered = list(self._given.open()) if self._given and not base else []
        layer_ids = [FINAL_LAYER_ID, *aux_layer_ids] if run.config.corpus.feature_cache_gb else []

        text_file = PromptWriter(run, base, unanswered).write(self._num_to_write, layer_ids)
        addition = synthetic_addition(run, text_file, base, self._given, self._replaced)
        answer(run, CorpusBuilder(run, addition), aux_layer_ids, reserved_bytes)
        run.process_group.on_main(lambda: shutil.rmtree(PartialCorpus(run.corpus_folder).synthetic_folder))


def answer(run: Run, builder: CorpusBuilder, aux_layer_ids: Sequence[int], reserved_bytes: float) -> None:
    """Has the target answer the builder's prompts, and logs the corpus that results."""
    plan = builder.start(aux_layer_ids, reserved_bytes)
    with run.tracker("generate", builder.recipe) as tracker:
        started = time.perf_counter()
        tokens_per_second = builder.answer_prompts(plan) / (time.perf_counter() - started)
        builder.finish(plan)
        _log_totals(Corpus(run.corpus_folder), tokens_per_second, tracker)


def _likely_aux_layer_ids(run: Run) -> list[int]:
    """Returns the layers that drafters of later commands will read, if their settings stay as they are now."""
    aux_layer_ids: list[int] = []
    for method in run.config.chosen_methods:
        settings = run.config.method(method)
        if settings.needs_draft_model:
            continue
        try:
            aux_layer_ids += get_method(method).prepare(settings, run.source, None)
        except UserError:
            continue  # the command that trains this method will report it
    return aux_layer_ids


def _log_totals(corpus: Corpus, tokens_per_second: float, tracker: Tracker) -> None:
    splits = corpus.manifest.splits
    num_answers = sum(split.rows for split in splits.values())
    num_tokens = sum(split.answer_tokens for split in splits.values())
    num_cut_off = sum(split.cut_off for split in splits.values())

    totals = {"rows": num_answers, "answer_tokens": num_tokens, "cut_off": num_cut_off}
    tracker.log({"generate": totals | {"tokens_per_second": tokens_per_second}})
    log.info(
        "generate: %d answers, %d tokens (%d to train on) at %.0f tokens/s; %d answers hit the length limit.",
        num_answers,
        num_tokens,
        splits[TRAIN].answer_tokens,
        tokens_per_second,
        num_cut_off,
    )
    if num_cut_off > num_answers / 2:
        log.warning("Most answers are cut off, so no drafter sees their ends. generate.max_new_tokens is the cap.")

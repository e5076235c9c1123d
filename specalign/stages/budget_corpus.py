"""Grows the corpus for a budget, one instalment at a time, and times each."""

import logging
import math
from dataclasses import replace

import numpy as np

from specalign.config.remembered import Preset
from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.prompts import stream_conversations
from specalign.data.readers.sources import is_gone, read_records
from specalign.data.splits import MIN_GROUPS, TEST, VALIDATION
from specalign.data.user_turn import OpenUserTurn
from specalign.generation.partial_corpus import PartialCorpus
from specalign.generation.synthetic import SYNTHETIC_COST, NoNewPrompts
from specalign.stages.budget_choices import Choices
from specalign.stages.building import with_corpus
from specalign.stages.generate import GenerateStage
from specalign.stages.trials import time_generation
from specalign.utils.errors import UserError, require
from specalign.workspace.drafter_selection import choose_drafters_to_train
from specalign.workspace.reuse import corpus_changes, is_new_target_for_same_tokens, may_only_add_rows
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NUM_HELD_OUT = 24  # of a few given prompts, where the target's own will do the training
_MIN_INHERITED_HELD_OUT = 4  # of each held-out split of a corpus that a new target answers again
_NUM_SAMPLED_RECORDS = 256


class CorpusGrowth:
    """Adds the given prompts in their order and, once they run out, prompts that the target writes.

    A record of a prompt file may give several rows of the corpus. `guessed_seconds` is the estimate for one answer.
    """

    def __init__(self, run: Run, preset: Preset | None, choices: Choices, guessed_seconds: float) -> None:
        self._run = run
        self._preset = preset
        self._choices = choices
        self._state = choices.state
        self._guessed_seconds = guessed_seconds
        data = run.config.data

        corpus = run.corpus
        if not choices.is_resumed:
            _require_no_unfinished_corpus(run)
            self._state.may_grow_corpus = not (corpus and run.config.corpus.path)

        reads_given = data.names_prompts or not (data.describe or data.synthetic_rows)
        has_lost_files = any(is_gone(source.path) for source in data.dataset_spec.sources)
        self._may_read = reads_given and not has_lost_files and self._is_open("data.max_rows")
        self._may_write = self._is_open("data.synthetic_rows") and _can_write_prompts(run)

        self._keeps_corpus = corpus is not None and self._is_kept(corpus)
        self._rows_per_record = self._sample_rows_per_record()

    @property
    def num_rows(self) -> int:
        return self._corpus.manifest.num_rows if self._corpus else 0

    @property
    def is_timed(self) -> bool:
        return bool(self._state.seconds_per_given_row or self._state.seconds_per_synthetic_row)

    @property
    def seconds_per_row(self) -> float:
        """The least that a further row takes."""
        return self._state.seconds_per_given_row or self._state.seconds_per_synthetic_row or self._guessed_seconds

    def seconds_for(self, num_given: int, num_synthetic: int) -> float:
        # A given row with its own answer costs next to nothing, and says nothing about one that is generated.
        per_answer = self._guessed_seconds if self._run.config.data.answers == "keep" else self.seconds_per_row
        per_synthetic_row = self._state.seconds_per_synthetic_row or SYNTHETIC_COST * per_answer
        return num_given * self.seconds_per_row + num_synthetic * per_synthetic_row

    def num_addable(self, seconds: float) -> tuple[int, int]:
        """Returns how many further rows this time buys: with given prompts, and then with synthetic ones."""
        seconds = max(0.0, seconds)
        num_given = self._num_given(math.ceil(seconds / self.seconds_per_row))
        left = max(0.0, seconds - self.seconds_for(num_given, 0))
        return num_given, math.ceil(left / self.seconds_for(0, 1)) if self._may_write else 0

    def held_out_settings(self) -> dict[str, object]:
        """Holds out more of a few given prompts, since they are the judge and the target can write others."""
        num_given = self._count_records(math.ceil(_NUM_HELD_OUT / self._run.config.data.held_out_fraction))
        if not (self._may_write and num_given):
            return {}
        return {"data.held_out_fraction": round(min(1 / MIN_GROUPS, _NUM_HELD_OUT / num_given), 3)}

    def add(self, count: int) -> None:
        """Adds up to `count` rows, and whatever the user's own settings ask for."""
        num_given = self._num_given(max(count, self._fewest_first_rows()))
        num_synthetic = max(0, count - num_given) if self._may_write else 0
        values: dict[str, object] = {"data.synthetic_rows": self._num_asked_for}

        if self._may_read:
            num_records = self._num_read + math.ceil(num_given / self._rows_per_record)
            # With no limit, a later command takes up the rows that are appended.
            values["data.max_rows"] = num_records if self._count_records(num_records + 1) > num_records else None
        self._choices.choose(values)

        # The given prompts come first, unless they are too few to make a corpus or the user has asked for no others.
        if not num_synthetic or (num_given and (self._corpus or num_given >= MIN_GROUPS)):
            self.generate()
        if num_synthetic:
            self._choices.choose({"data.synthetic_rows": self._num_asked_for + num_synthetic})
            self.generate()

    def generate(self, is_timed: bool = True) -> None:
        """Generates what the corpus lacks under the present settings."""
        before = self._corpus.manifest if self._corpus else None
        seconds = time_generation(self._run, self._generate)
        assert self._corpus is not None
        after = self._corpus.manifest

        num_synthetic = after.num_synthetic_rows - (before.num_synthetic_rows if before else 0)
        num_given = after.num_rows - (before.num_rows if before else 0) - num_synthetic
        if num_synthetic < self._num_asked_for - (before.recipe.get(inputs.SYNTHETIC_ROWS, 0) if before else 0):
            self._may_write = False  # the target has run out of prompts

        if is_timed and num_given + num_synthetic:
            per_given_row = seconds / (num_given + SYNTHETIC_COST * num_synthetic)
            if num_given:
                self._state.seconds_per_given_row = per_given_row
            if num_synthetic:
                self._state.seconds_per_synthetic_row = SYNTHETIC_COST * per_given_row
        self._choices.store()

    def _generate(self) -> None:
        run = self._run
        try:
            with with_corpus(run, self._preset, choose_drafters_to_train(run), before_work=self._choices.store):
                self._keeps_corpus = True
        except NoNewPrompts as reason:
            if not self._corpus:
                raise
            log.warning("budget: no more prompts are written. %s", reason)
            self._choices.choose({"data.synthetic_rows": self._num_asked_for})
            self._may_write = False

    def _is_open(self, key: str) -> bool:
        return self._state.may_grow_corpus and self._choices.is_open(key)

    def _is_kept(self, corpus: Corpus) -> bool:
        """Returns whether the corpus on disk grows, or else is replaced. It raises if neither is allowed."""
        run = self._run
        config = run.config
        if self._may_read and not self._choices.is_resumed:
            config.data.max_rows = corpus.manifest.reading.rows or None
        if self._may_write and not self._choices.is_resumed:
            config.data.synthetic_rows = corpus.manifest.recipe.get(inputs.SYNTHETIC_ROWS, 0)

        changes = corpus_changes(run, corpus)
        if not may_only_add_rows(changes):
            return False
        if all(change.key != inputs.PROMPTS for change in changes):
            return True

        # The files' first rows are no longer the corpus's, so only all of them can show that none is lost.
        is_cut = self._may_read and not self._choices.is_resumed
        if is_cut:
            config.data.max_rows = None
        is_kept = GenerateStage(run, will_train=True).kept is not None
        if is_kept and is_cut and corpus.manifest.reading.rows:
            log.warning("budget: the new prompts do not come after the old ones, so all of them are answered.")
            self._choices.choose({"data.max_rows": None})
            self._may_read = False
        return is_kept

    @property
    def _corpus(self) -> Corpus | None:
        return self._run.corpus if self._keeps_corpus else None

    @property
    def _num_read(self) -> int:
        return self._corpus.manifest.reading.rows if self._corpus else 0

    @property
    def _num_asked_for(self) -> int:
        """The synthetic rows that the corpus was made with. It may have fewer."""
        return self._corpus.manifest.recipe.get(inputs.SYNTHETIC_ROWS, 0) if self._corpus else 0

    def _num_given(self, most: int) -> int:
        """Returns how many further rows the given prompts have, up to `most`."""
        num_records = self._count_records(self._num_read + math.ceil(most / self._rows_per_record)) - self._num_read
        return max(0, round(num_records * self._rows_per_record))

    def _fewest_first_rows(self) -> int:
        """Returns the rows that reach a few held-out prompts of a corpus that a new target answers again."""
        replaced = None if self._keeps_corpus else self._run.corpus
        if not (replaced and is_new_target_for_same_tokens(corpus_changes(self._run, replaced))):
            return 0
        first_ids = [replaced.held_out(split).row_ids()[:_MIN_INHERITED_HELD_OUT] for split in (VALIDATION, TEST)]
        return int(np.concatenate(first_ids).max()) + 1

    def _count_records(self, most: int) -> int:
        if not (self._may_read and most):
            return 0
        dataset_spec = replace(self._run.config.data.dataset_spec, max_rows=most)
        return self._run.process_group.on_main(lambda: sum(1 for _ in read_records(dataset_spec)))

    def _sample_rows_per_record(self) -> float:
        dataset_spec = replace(self._run.config.data.dataset_spec, max_rows=_NUM_SAMPLED_RECORDS)
        num_records = self._count_records(_NUM_SAMPLED_RECORDS)
        if not num_records:
            return 1.0
        num_rows = self._run.process_group.on_main(lambda: sum(1 for _ in stream_conversations(dataset_spec)))
        return max(1.0, num_rows / num_records)


def _require_no_unfinished_corpus(run: Run) -> None:
    partial = PartialCorpus(run.corpus_folder)
    is_unfinished = run.process_group.on_main(
        lambda: partial.exists() and partial.journal.has_entries() and not partial.is_merged()
    )
    require(
        not is_unfinished or run.config.overwrite,
        f"{partial.folder} holds answers from another command, and finishing them might take longer than this budget. "
        "Finish them with stage=generate, or give overwrite=true to discard them.",
    )


def _can_write_prompts(run: Run) -> bool:
    try:
        OpenUserTurn(run.encoder, run.source.name)
    except UserError:
        if run.config.data.describe:
            raise
        log.info("budget: %s has no chat template with a user turn, so it can write no prompts.", run.source.name)
        return False
    return True

"""Grows the corpus for a budget, one instalment at a time, and times each."""

import logging
import math
from dataclasses import replace

from specalign.config.remembered import Preset
from specalign.data.readers.sources import is_gone, read_records
from specalign.data.splits import MIN_GROUPS
from specalign.data.user_turn import OpenUserTurn
from specalign.generation.partial_corpus import PartialCorpus
from specalign.generation.synthetic import SYNTHETIC_COST, NoNewPrompts
from specalign.stages.budget_choices import Choices
from specalign.stages.building import with_corpus
from specalign.stages.trials import time_generation
from specalign.utils.errors import UserError
from specalign.workspace.drafter_selection import choose_drafters_to_train
from specalign.workspace.reuse import corpus_changes, may_only_add_rows
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NUM_HELD_OUT = 24  # of a few given prompts, where the target's own will do the training


class CorpusGrowth:
    """Adds the given prompts in their order and, once they run out, prompts that the target writes."""

    def __init__(self, run: Run, preset: Preset | None, choices: Choices) -> None:
        self._run = run
        self._preset = preset
        self._choices = choices
        data = run.config.data

        corpus = run.corpus
        self.keeps_corpus = corpus is not None and may_only_add_rows(corpus_changes(run, corpus))
        # Other runs may use a corpus that the budget has not made.
        is_shared = self.keeps_corpus and bool(run.config.corpus.path) and "data.max_rows" not in choices.state.choices

        has_lost_files = any(is_gone(source.path) for source in data.dataset_spec.sources)
        reads_given = data.names_prompts or not (data.describe or data.synthetic_rows)
        if corpus and self.keeps_corpus and not data.names_prompts:
            reads_given = corpus.manifest.has_bundled_prompts and not data.num_synthetic_rows
        self._may_read = reads_given and choices.is_open("data.max_rows") and not (is_shared or has_lost_files)
        self._may_write = choices.is_open("data.synthetic_rows") and not is_shared and _can_write_prompts(run)

    @property
    def num_rows(self) -> int:
        return self._run.corpus.manifest.num_rows if self._run.corpus and self.keeps_corpus else 0

    def num_addable(self, most: int) -> tuple[int, int]:
        """Returns how many of `most` further rows would have given prompts, and how many synthetic ones."""
        num_given = self._count_given(self._num_read + most) - self._num_read if self._may_read else 0
        return max(0, num_given), most - max(0, num_given) if self._may_write else 0

    def finish_pending(self) -> None:
        """Ends an instalment that was stopped."""
        if self._choices.is_resumed or PartialCorpus(self._run.corpus_folder).exists():
            self._generate()

    def add(self, count: int) -> int:
        """Adds up to `count` rows, and whatever the user's own settings ask for. Returns how many it added."""
        choices = self._choices
        corpus = self._run.corpus if self.keeps_corpus else None
        rows_before = self.num_rows
        written_before = corpus.manifest.num_synthetic_rows if corpus else 0
        asked_before = corpus.manifest.recipe.get("data.synthetic_rows", 0) if corpus else 0

        num_given, num_synthetic = self.num_addable(count)
        if not corpus and num_given >= MIN_GROUPS:
            num_synthetic = 0  # the given prompts come first, alone
        values: dict[str, object] = {"data.synthetic_rows": asked_before + num_synthetic}
        if self._may_read:
            # With no limit, a later command takes up the rows that are appended.
            has_more = self._count_given(self._num_read + num_given + 1) > self._num_read + num_given
            values["data.max_rows"] = self._num_read + num_given if has_more else None
        choices.choose(values)

        seconds = time_generation(self._run, self._generate)
        assert self._run.corpus is not None
        num_added = self.num_rows - rows_before
        num_written = self._run.corpus.manifest.num_synthetic_rows - written_before
        if num_written < num_synthetic:
            self._may_write = False
        if num_added:
            choices.state.seconds_per_row = seconds / (num_added + (SYNTHETIC_COST - 1) * num_written)
        choices.store()
        return num_added

    def held_out_settings(self) -> dict[str, object]:
        """Holds out more of a few given prompts, since they are the judge and the target can write others."""
        num_given = self._count_given(math.ceil(_NUM_HELD_OUT / self._run.config.data.held_out_fraction))
        if not (self._may_read and self._may_write and num_given):
            return {}
        return {"data.held_out_fraction": round(min(1 / MIN_GROUPS, _NUM_HELD_OUT / num_given), 3)}

    def _generate(self) -> None:
        run = self._run
        try:
            with with_corpus(run, self._preset, choose_drafters_to_train(run), before_work=self._choices.store):
                self.keeps_corpus = True
        except NoNewPrompts as reason:
            if not run.corpus:
                raise
            log.warning("budget: no more prompts are written. %s", reason)
            self._choices.choose({"data.synthetic_rows": run.corpus.manifest.recipe.get("data.synthetic_rows", 0)})
            self.keeps_corpus = True
            self._may_write = False

    @property
    def _num_read(self) -> int:
        return self._run.corpus.manifest.reading.rows if self._run.corpus and self.keeps_corpus else 0

    def _count_given(self, most: int) -> int:
        if not self._may_read:
            return 0
        dataset_spec = replace(self._run.config.data.dataset_spec, max_rows=most)
        return self._run.process_group.on_main(lambda: sum(1 for _ in read_records(dataset_spec)))


def _can_write_prompts(run: Run) -> bool:
    try:
        OpenUserTurn(run.encoder, run.source.name)
    except UserError:
        if run.config.data.describe:
            raise
        log.info("budget: %s has no chat template with a user turn, so it can write no prompts.", run.source.name)
        return False
    return True

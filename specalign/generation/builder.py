"""Builds or extends a corpus: collects an answer to each prompt in a journal, and writes the examples at the end."""

import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from specalign.config.remembered import corpus_settings
from specalign.data import recipe as inputs
from specalign.data.corpus import HIDDEN_STATES_FOLDER, merge_into_corpus, write_corpus
from specalign.data.example import Example
from specalign.data.growth import write_earlier_splits
from specalign.data.journal import JournalEntry
from specalign.data.prompt_table import PromptTable, key_numbers
from specalign.data.prompts import Prompt
from specalign.data.recipe import Recipe
from specalign.data.splits import TEST, TRAIN, VALIDATION
from specalign.data.tokenised_prompts import remove_other_tables
from specalign.generation.additions import Addition
from specalign.generation.answering import answer_locally
from specalign.generation.caching import HiddenStateCaching
from specalign.generation.partial_corpus import GenerationPlan, PartialCorpus
from specalign.generation.server import answer_with_server
from specalign.generation.vllm import answer_with_vllm
from specalign.planning.disk import cache_limit
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.utils.errors import require
from specalign.utils.files import remove_leftovers, replace_folder
from specalign.utils.paths import folder_bytes, free_bytes
from specalign.workspace.reuse import CORPUS_LOCATION_KEYS, can_reuse
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class CorpusBuilder:
    """Builds the run's corpus, or resumes building it.

    The constructor changes no corpus. Then every rank calls `start`, `answer_prompts` and `finish`, while rank 0 holds
    the corpus's lock for writing.
    """

    def __init__(self, run: Run, addition: Addition) -> None:
        self._run = run
        self._addition = addition
        self._partial = PartialCorpus(run.corpus_folder)
        self.prompts = addition.prompts
        self.recipe = addition.origin.recipe
        self._can_resume()  # raises now, before any work, if unfinished answers were made with other inputs

        # Each has one value for each prompt.
        self._splits = addition.splits
        self._is_kept = self.prompts.kept_answer_lengths() > 0

        if run.config.data.answers == "keep":
            num_kept = self._is_kept.sum()
            log.info("%d answers are kept, and the target writes the other %d.", num_kept, len(self.prompts) - num_kept)

    def prompts_in(self, split: str) -> PromptTable:
        return self.prompts[self._splits == split]

    def seen_among(self, keys: Collection[str]) -> set[str]:
        """Returns those of `keys` that are of training or validation prompts."""
        is_seen = np.isin(key_numbers(keys), self.prompts[self._splits != TEST].keys())
        return {key for key, seen in zip(keys, is_seen, strict=True) if seen}

    def start(self, aux_layer_ids: Iterable[int], reserved_bytes: float) -> GenerationPlan:
        """Opens the partial corpus, and returns its plan.

        A new plan caches the hidden states of `aux_layer_ids`, and leaves `reserved_bytes` of disk for other outputs.
        """
        return self._run.process_group.on_main(lambda: self._start(aux_layer_ids, reserved_bytes))

    def answer_prompts(self, plan: GenerationPlan) -> int:
        """Adds the missing answers to the journal, and returns how many tokens all ranks have added."""
        process_group = self._run.process_group
        journal = self._partial.journal

        answered = process_group.on_main(journal.row_ids)
        if len(answered):
            log.info("generate: resuming, with %d of %d answers done.", len(answered), len(self.prompts))

        num_tokens = 0
        for entries in self._missing_answers(plan, answered):
            journal.append(entries)
            num_tokens += sum(len(entry.answer_ids) for entry in entries)
        return sum(process_group.gather(num_tokens))

    def finish(self, plan: GenerationPlan) -> None:
        """Turns the journal into the corpus. A single rename replaces or extends any earlier one."""
        self._run.process_group.on_main(lambda: self._finish(plan))

    def _partial_recipe(self) -> Recipe:
        """Adds who answers to the recipe. A finished corpus is reused whoever answered, but two are never mixed."""
        server = self._run.config.generate.server
        recipe = self.recipe | {inputs.ANSWERED_BY: self._answerer, "generate.server.model": server.model}
        if self._addition.base:
            recipe[inputs.EXTENDS] = self._addition.base.id
        if self._run.config.target.runs_in_vllm:
            recipe["vllm.args"] = self._run.vllm.quantisation
        return recipe

    @property
    def _answerer(self) -> str:
        if self._run.config.generate.server.url:
            return "a server"
        return "vLLM" if self._run.config.target.runs_in_vllm else "specalign"

    def _can_resume(self) -> bool:
        if not self._partial.exists() or self._partial.is_merged():
            return False
        plan = self._partial.read_plan()
        if not self._partial.journal.has_entries():
            return False

        return can_reuse(
            self._run,
            f"The unfinished corpus in {self._partial.folder}",
            stored=plan.recipe,
            wanted=self._partial_recipe(),
            location_keys=CORPUS_LOCATION_KEYS,
        )

    def _start(self, aux_layer_ids: Iterable[int], reserved_bytes: float) -> GenerationPlan:
        config = self._run.config
        remove_other_tables(self._partial.prompts_folder, self._addition.tokenised)
        if self._can_resume():
            plan = self._partial.read_plan()
        else:
            self._partial.reset()
            spare_bytes = free_bytes(self._partial.folder) - reserved_bytes
            stored_bytes = folder_bytes(self._run.corpus_folder / HIDDEN_STATES_FOLDER) if self._addition.base else 0
            plan = GenerationPlan(
                recipe=self._partial_recipe(),
                taps=sorted({FINAL_LAYER_ID, *aux_layer_ids}),
                cache_bytes=cache_limit(config, spare_bytes + stored_bytes) - stored_bytes,
            )

        plan = replace(plan, allows_text=plan.allows_text or config.generate.server.allow_text)
        self._partial.write_plan(plan)
        return plan

    def _missing_answers(self, plan: GenerationPlan, answered: NDArray) -> Iterator[list[JournalEntry]]:
        """Yields this rank's new answers. Those that `data.answers=keep` keeps need no journal."""
        run = self._run
        to_generate = self.prompts[~self._is_kept]
        is_answered = np.isin(to_generate.row_ids(), answered)
        if is_answered.all():
            return

        if run.config.generate.server.url:
            if run.process_group.is_main:
                yield from answer_with_server(run, to_generate, is_answered)
            return

        trained_on = self.prompts[~self._is_kept & (self._splits != TEST)]
        caching = HiddenStateCaching(run, plan, self._partial.hidden_states_folder, trained_on)
        answer = answer_with_vllm if run.config.target.runs_in_vllm else answer_locally
        yield from answer(run, to_generate, is_answered, caching)

    def _finish(self, plan: GenerationPlan) -> None:
        run = self._run
        partial = self._partial
        row_ids = self.prompts.row_ids()
        is_in_journal = np.isin(row_ids, partial.journal.row_ids())
        has_answer = is_in_journal | self._is_kept
        self._require_enough_answers(has_answer)

        allows_text = plan.allows_text and run.config.generate.server.url
        answered_by = f"{self._answerer}, text allowed" if allows_text else self._answerer
        base = self._addition.base
        if base and answered_by not in base.manifest.answered_by.split("; "):
            answered_by = f"{base.manifest.answered_by}; {answered_by}"
        elif base:
            answered_by = base.manifest.answered_by
        origin = replace(
            self._addition.origin,
            settings=corpus_settings(run.config),
            answered_by=answered_by,
            left_out=[*self._addition.origin.left_out, *row_ids[~has_answer].tolist()],
        )

        staging = partial.staging_folder
        remove_leftovers(staging)
        remove_leftovers(partial.hidden_states_folder)
        if replaced := self._addition.replaced:
            write_earlier_splits(staging, replaced)
        if text_file := self._addition.text_file:
            shutil.copyfile(text_file, staging / f"synthetic-{row_ids[0]}.jsonl")
        write_corpus(staging, self._examples(has_answer, is_in_journal), origin, base.manifest if base else None)

        if base:
            merge_into_corpus(run.corpus_folder, staging)
        else:
            replace_folder(run.corpus_folder, staging)
        partial.remove()

    def _require_enough_answers(self, has_answer: NDArray) -> None:
        server = self._run.config.generate.server
        max_missing = server.max_failed_rows if server.url else 0
        num_answers = has_answer.sum()
        require(
            len(self.prompts) - num_answers <= max_missing
            and (self._addition.base or set(self._splits[has_answer]) == {TRAIN, VALIDATION, TEST}),
            f"Only {num_answers} of {len(self.prompts)} answers are in {self._partial.folder}. Every rank must write "
            "to the same file system, and every split needs an answer. The same command resumes.",
        )

    def _examples(self, has_answer: NDArray, is_in_journal: NDArray) -> Iterator[Example]:
        """Joins each prompt with its answer. The prompts and the journal's entries are both in order of row id."""
        entries = self._partial.journal.entries()
        for index in np.flatnonzero(has_answer):
            prompt = self.prompts[index]
            entry = next(entries) if is_in_journal[index] else _kept_answer(prompt, self._run.source.stop_ids)
            require(entry.row_id == prompt.row_id, f"{self._partial.folder} is damaged. Delete it, and run again.")
            yield Example(
                row_id=entry.row_id,
                split=self._splits[index],
                category=prompt.category,
                input_ids=entry.prompt_ids + entry.answer_ids,
                loss_mask=[0] * len(entry.prompt_ids) + [1] * len(entry.answer_ids),
                finish_reason=entry.finish_reason,
                prompt_key=prompt.key,
            )


def _kept_answer(prompt: Prompt, stop_ids: Collection[int]) -> JournalEntry:
    """Returns the entry of a prompt whose answer comes from the data."""
    assert prompt.answer_ids is not None
    finish_reason = "stop" if prompt.answer_ids[-1] in stop_ids else "length"
    return JournalEntry(prompt.row_id, prompt.token_ids, prompt.answer_ids, finish_reason)

"""Builds a corpus: reads the prompts, collects an answer to each in a journal, and writes the examples at the end."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from specalign.config.remembered import corpus_settings
from specalign.data import recipe as inputs
from specalign.data.corpus import write_corpus
from specalign.data.example import Example
from specalign.data.journal import JournalEntry
from specalign.data.manifest import CorpusOrigin
from specalign.data.prompts import Prompt, digest_conversations, encode_prompts, open_read_log, stream_conversations
from specalign.data.recipe import Recipe
from specalign.data.splits import TEST, assign_splits
from specalign.generation.answering import HiddenStateCaching, answer_locally
from specalign.generation.partial_corpus import GenerationPlan, PartialCorpus
from specalign.generation.server import answer_with_server
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.utils.errors import require
from specalign.utils.files import remove_leftovers, replace_folder
from specalign.utils.paths import free_bytes
from specalign.workspace.recipes import corpus_recipe
from specalign.workspace.reuse import CORPUS_LOCATION_KEYS, can_reuse
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class CorpusBuilder:
    """Builds the run's corpus, or resumes building it.

    The constructor reads and checks the prompts, and writes nothing. Then every rank calls `start`, `answer_prompts`
    and `finish`, while rank 0 holds the corpus's lock for writing.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._partial = PartialCorpus(run.corpus_folder)

        data = run.config.data
        if not (data.path or data.mix):
            log.info("data.path is not set, so the bundled, model-written prompts are used.")
        self._read_log = open_read_log(data.dataset_spec)
        conversations = list(stream_conversations(data.dataset_spec, self._read_log))

        self.recipe = corpus_recipe(run) | {inputs.PROMPTS: digest_conversations(conversations)}
        self.prompts = encode_prompts(conversations, run.encoder(data.thinking), self._read_log)
        self._can_resume()  # raises now, before any work, if unfinished answers were made with other inputs
        self.split_by_row_id = _assign_splits(run, self.prompts)

        if data.answers == "keep":
            num_kept = sum(prompt.answer_ids is not None for prompt in self.prompts)
            log.info("%d answers are kept, and the target writes the other %d.", num_kept, len(self.prompts) - num_kept)

    def prompts_in(self, split: str) -> list[Prompt]:
        return [prompt for prompt in self.prompts if self.split_by_row_id[prompt.row_id] == split]

    def non_test_prompts(self) -> list[Prompt]:
        """Returns the prompts of the training and validation splits."""
        return [prompt for prompt in self.prompts if self.split_by_row_id[prompt.row_id] != TEST]

    def start(self, aux_layer_ids: Iterable[int], reserved_bytes: float) -> GenerationPlan:
        """Opens the partial corpus, and returns its plan.

        A new plan caches the hidden states of `aux_layer_ids`, and leaves `reserved_bytes` of disk for other outputs.
        """
        return self._run.process_group.on_main(lambda: self._start(aux_layer_ids, reserved_bytes))

    def answer_prompts(self, plan: GenerationPlan) -> float:
        """Adds the missing answers to the journal, and returns the tokens per second of all ranks together."""
        process_group = self._run.process_group
        journal = self._partial.journal

        answered = process_group.on_main(journal.row_ids)
        if answered:
            log.info("generate: resuming, with %d of %d answers done.", len(answered), len(self.prompts))

        started = time.perf_counter()
        num_tokens = 0
        for entries in self._missing_answers(plan, answered):
            journal.append(entries)
            num_tokens += sum(len(entry.answer_ids) for entry in entries)
        return sum(process_group.gather(num_tokens)) / (time.perf_counter() - started)

    def finish(self, plan: GenerationPlan) -> None:
        """Turns the journal into the corpus, which replaces any earlier one in a single rename."""
        self._run.process_group.on_main(lambda: self._finish(plan))

    def _partial_recipe(self) -> Recipe:
        """Adds who answers to the recipe. A finished corpus is reused whoever answered, but two are never mixed."""
        server = self._run.config.generate.server
        answered_by = "a server" if server.url else "specalign"
        return self.recipe | {inputs.ANSWERED_BY: answered_by, "generate.server.model": server.model}

    def _can_resume(self) -> bool:
        if not self._partial.exists():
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
        if self._can_resume():
            plan = self._partial.read_plan()
        else:
            self._partial.reset()
            # The cache only saves time, so it takes at most half of the disk that the run's outputs leave free.
            spare_bytes = free_bytes(self._partial.folder) - reserved_bytes
            plan = GenerationPlan(
                recipe=self._partial_recipe(),
                taps=sorted({FINAL_LAYER_ID, *aux_layer_ids}),
                cache_bytes=min(config.corpus.feature_cache_gb * 1e9, spare_bytes / 2),
            )

        plan = replace(plan, allows_text=plan.allows_text or config.generate.server.allow_text)
        self._partial.write_plan(plan)
        return plan

    def _missing_answers(self, plan: GenerationPlan, answered: set[int]) -> Iterator[list[JournalEntry]]:
        """Yields this rank's new answers: first those that `data.answers=keep` keeps, then the target's."""
        run = self._run
        kept = [prompt for prompt in self.prompts if prompt.answer_ids is not None]
        if run.process_group.is_main and kept:
            yield [_kept_answer(prompt, run.source.stop_ids) for prompt in kept if prompt.row_id not in answered]

        to_generate = [prompt for prompt in self.prompts if prompt.answer_ids is None]
        generated = answered & {prompt.row_id for prompt in to_generate}
        if len(generated) == len(to_generate):
            return

        if not run.config.generate.server.url:
            caching = HiddenStateCaching(
                folder=self._partial.hidden_states_folder,
                aux_layer_ids=plan.taps,
                budget_bytes=plan.cache_bytes,
                row_ids={prompt.row_id for prompt in self.non_test_prompts()},
            )
            yield from answer_locally(run, to_generate, generated, caching)
        elif run.process_group.is_main:
            yield from answer_with_server(run, to_generate, generated)

    def _finish(self, plan: GenerationPlan) -> None:
        run = self._run
        partial = self._partial
        prompt_by_row_id = {prompt.row_id: prompt for prompt in self.prompts}
        answered = partial.journal.row_ids()
        self._require_enough_answers(answered)

        origin = CorpusOrigin(
            target=run.source.identity(),
            recipe=self.recipe,
            settings=corpus_settings(run.config),
            reading=self._read_log.summary(),
            answered_by=self._describe_answerer(plan),
            left_out=sorted(prompt_by_row_id.keys() - answered),
        )
        examples = (self._example(prompt_by_row_id[entry.row_id], entry) for entry in partial.journal.entries())

        remove_leftovers(partial.staging_folder)
        remove_leftovers(partial.hidden_states_folder)
        write_corpus(partial.staging_folder, examples, origin)
        replace_folder(run.corpus_folder, partial.staging_folder)
        partial.remove()

    def _require_enough_answers(self, answered: set[int]) -> None:
        server = self._run.config.generate.server
        max_missing = server.max_failed_rows if server.url else 0
        num_missing = len(self.prompts) - len(answered)
        answered_splits = {self.split_by_row_id[row_id] for row_id in answered}
        require(
            num_missing <= max_missing and answered_splits == set(self.split_by_row_id.values()),
            f"Only {len(answered)} of {len(self.prompts)} answers are in {self._partial.folder}. Every rank must write "
            "to the same file system, and every split needs an answer. The same command resumes.",
        )

    def _describe_answerer(self, plan: GenerationPlan) -> str:
        if not self._run.config.generate.server.url:
            return "specalign"
        return "a server, text allowed" if plan.allows_text else "a server"

    def _example(self, prompt: Prompt, entry: JournalEntry) -> Example:
        return Example(
            row_id=entry.row_id,
            split=self.split_by_row_id[entry.row_id],
            category=prompt.category,
            input_ids=entry.prompt_ids + entry.answer_ids,
            loss_mask=[0] * len(entry.prompt_ids) + [1] * len(entry.answer_ids),
            finish_reason=entry.finish_reason,
            prompt_key=prompt.key,
        )


def _assign_splits(run: Run, prompts: list[Prompt]) -> dict[int, str]:
    """Returns each prompt's split by its row id. Prompts that `eval.path` has too go to the test split if possible."""
    data = run.config.data
    eval_keys = {prompt.key for prompt in run.eval_prompts}
    splits = assign_splits(prompts, data.held_out_fraction, data.max_held_out, reserved=eval_keys)
    split_by_row_id = {prompt.row_id: split for prompt, split in zip(prompts, splits, strict=True)}

    shared = [prompt for prompt in prompts if prompt.key in eval_keys]
    if shared:
        num_in_test = sum(split_by_row_id[prompt.row_id] == TEST for prompt in shared)
        log.warning(
            "%d prompt(s) are in eval.path too, and %d of them are kept from training.", len(shared), num_in_test
        )
    return split_by_row_id


def _kept_answer(prompt: Prompt, stop_ids: Collection[int]) -> JournalEntry:
    """Returns the journal entry of a prompt whose answer comes from the data."""
    assert prompt.answer_ids is not None
    finish_reason = "stop" if prompt.answer_ids[-1] in stop_ids else "length"
    return JournalEntry(prompt.row_id, prompt.token_ids, prompt.answer_ids, finish_reason)

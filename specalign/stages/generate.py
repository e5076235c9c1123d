"""stage=generate: the target answers the prompts."""

import logging
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from specalign.config.remembered import corpus_settings
from specalign.data import recipe as inputs
from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus, write_corpus
from specalign.data.example import Example
from specalign.data.journal import Journal, JournalEntry
from specalign.data.manifest import (
    CORPUS_VERSION,
    CorpusOrigin,
)
from specalign.data.prompts import (
    Prompt,
    digest_conversations,
    encode_prompts,
    open_read_log,
    stream_conversations,
)
from specalign.data.readers.sources import is_gone
from specalign.data.recipe import changed_inputs, describe_changes, migrate_recipe, wording
from specalign.data.splits import TEST, TRAIN, assign_splits
from specalign.generation.answering import Caching, answer_locally, answer_remotely
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.utils.errors import require
from specalign.utils.files import digest, free_bytes, read_versioned, remove_leftovers, replace_folder, write_json
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_LOCATIONS = ("data.path", "data.mix")
_PLAN = "plan.json"


def _kept_entry(prompt: Prompt, stop_ids: Collection[int]) -> JournalEntry:
    answer_ids = prompt.answer_ids or []
    return JournalEntry(prompt.row_id, prompt.token_ids, answer_ids, "stop" if answer_ids[-1] in stop_ids else "length")


class Generate:
    """Making one reads the prompts and decides whether the corpus can be reused; `execute` does the work."""

    def __init__(self, run: Run, will_train: bool) -> None:
        self.run, reading, corpus, folder = run, run.config.data.reading, run.corpus, run.corpus_folder.resolve()
        self.work = folder.with_name(f".{folder.name}.partial")
        self.reserved_bytes = 0.0  # disk that the feature cache must leave alone
        require(
            corpus or not run.corpus_folder.exists() or not any(run.corpus_folder.iterdir()),
            f"{run.corpus_folder} holds files but no corpus manifest. Set corpus.path to a new or empty folder.",
        )
        self.recipe, self.read_log = self._recipe(), open_read_log(reading)
        gone = [path for source in reading.sources if is_gone(path := source.path)]
        locations = {key: value for key, value in corpus_settings(run.config).items() if key in _LOCATIONS}
        if corpus and gone and all(corpus.manifest.settings.get(key, []) == locations[key] for key in locations):
            log.warning("%s is gone, so the corpus is taken to be up to date with it.", gone[0])
        elif corpus:
            self.recipe[inputs.PROMPTS] = digest_conversations(stream_conversations(reading))
        self.is_needed = not (corpus and self._can_reuse(corpus, will_train))
        if self.is_needed:
            self._read_prompts()

    def _read_prompts(self) -> None:
        run, data = self.run, self.run.config.data
        if not (data.path or data.mix):
            log.info("data.path is not set, so the bundled, model-written prompts are used.")
        conversations = list(stream_conversations(data.reading, self.read_log))
        self.recipe[inputs.PROMPTS] = digest_conversations(conversations)
        self.prompts = encode_prompts(conversations, run.encoder(data.thinking), self.read_log)
        self._can_resume()
        reserved = {prompt.key for prompt in run.eval_prompts}
        splits = assign_splits(self.prompts, data.held_out_fraction, data.max_held_out, reserved)
        self.splits = {prompt.row_id: split for prompt, split in zip(self.prompts, splits, strict=True)}
        if shared := [prompt for prompt in self.prompts if prompt.key in reserved]:
            num_held = sum(self.splits[prompt.row_id] == TEST for prompt in shared)
            log.warning(
                "%d prompt(s) are in eval.path too, and %d of them are kept from training.", len(shared), num_held
            )
        if data.answers == "keep":
            num_kept = sum(prompt.answer_ids is not None for prompt in self.prompts)
            log.info("%d answers are kept, and the target writes the other %d.", num_kept, len(self.prompts) - num_kept)

    def _can_reuse(self, corpus: Corpus, will_train: bool) -> bool:
        stage, what, stored = self.run.config.stage, f"The corpus in {corpus.folder}", dict(corpus.manifest.recipe)
        if stage not in ("generate", "all"):
            # Another seed here asks for another drafter or evaluation, not for other answers.
            stored.pop("seed", None)
        if stage == "generate" or will_train:
            is_current = self.run.can_reuse(what, stored, self.recipe, "run_dir or corpus.path")
            foreign = [] if is_current else corpus.foreign_files()
            require(not foreign, f"{what} holds files that specalign did not write, such as {foreign[:3]}. Move them.")
            return is_current
        # A new corpus would orphan the very checkpoints that this command is about.
        prompts = stored.pop(inputs.PROMPTS)
        changes = changed_inputs(stored, self.recipe)
        require(
            not changes,
            f"{what} was made with other inputs:{describe_changes(changes)}\nstage={stage} never replaces a corpus. Use another run_dir, "
            "or stage=all with overwrite=true.",
        )
        if prompts != self.recipe.get(inputs.PROMPTS, prompts):
            log.warning("%s is used as it is, though %s have changed since.", what, wording(inputs.PROMPTS))
        return True

    def seen_keys(self) -> set[str]:
        """`Corpus.seen_keys`, as it will be once this stage has run."""
        if not self.is_needed:
            return Corpus(self.run.corpus_folder).seen_keys()
        return {prompt.key for prompt in self.prompts if self.splits[prompt.row_id] != TEST}

    def _recipe(self) -> dict[str, Any]:
        """Whatever would change the corpus. A template may write the date, so its text counts, not its output."""
        config, source = self.run.config, self.run.source
        recipe: dict[str, Any] = {
            inputs.TARGET: source.fingerprint,
            inputs.TARGET_TOKENIZER: digest(source.tokenizer.get_vocab()),
            inputs.TARGET_CHAT_TEMPLATE: digest(source.tokenizer.chat_template),
            inputs.TARGET_STOP_TOKENS: sorted(source.stop_ids),
            "data.held_out_fraction": config.data.held_out_fraction,
            "data.max_held_out": config.data.max_held_out,
            "data.thinking": config.data.thinking,
            "data.answers": config.data.answers,
            "generate.max_new_tokens": config.generate.max_new_tokens,
        }
        recipe |= {f"generate.{key}": value for key, value in asdict(self.run.sampling(config.generate)).items()}
        return recipe | ({"seed": config.seed} if config.generate.temperature else {})

    def execute(self, aux_layer_ids: Sequence[int]) -> None:
        """The caller holds the corpus's lock for writing."""
        run, process_group = self.run, self.run.process_group
        journal = Journal(self.work / "answers")
        plan = process_group.on_main(lambda: self._start(sorted({FINAL_LAYER_ID, *aux_layer_ids})))
        done = process_group.on_main(journal.row_ids)
        if done:
            log.info("generate: resuming, with %d of %d answers done.", len(done), len(self.prompts))
        with run.tracker("generate", self.recipe) as tracker:
            num_tokens, started = 0, time.perf_counter()
            for entries in self._answers(done, plan):
                journal.append(entries)
                num_tokens += sum(len(entry.answer_ids) for entry in entries)
            speed = sum(process_group.gather(num_tokens)) / (time.perf_counter() - started)
            process_group.on_main(lambda: self._finish(journal, plan["allows_text"]))
            splits = {name: vars(counts) for name, counts in Corpus(run.corpus_folder).manifest.splits.items()}
            totals = {key: sum(split[key] for split in splits.values()) for key in splits[TRAIN]}
            tracker.log({"generate": totals | {"tokens_per_second": speed}})
        log.info(
            "generate: %d answers, %d tokens (%d to train on) at %.0f tokens/s; %d answers hit the length limit.",
            totals["rows"],
            totals["answer_tokens"],
            splits[TRAIN]["answer_tokens"],
            speed,
            totals["cut_off"],
        )
        if totals["cut_off"] > totals["rows"] / 2:
            log.warning("Most answers are cut off, so no drafter sees their ends. generate.max_new_tokens is the cap.")

    def reuse(self) -> None:
        log.info("generate: reusing the corpus in %s.", self.run.corpus_folder)
        # A kill just after the corpus moved out of the work folder leaves the rest of it behind.
        if self.run.process_group.is_main and (self.work / _PLAN).exists() and not (self.work / "corpus").exists():
            shutil.rmtree(self.work, ignore_errors=True)

    def _answers(self, done: set[int], plan: dict[str, Any]) -> Iterator[list[JournalEntry]]:
        run = self.run
        kept = [prompt for prompt in self.prompts if prompt.answer_ids is not None]
        if run.process_group.is_main and kept:
            yield [_kept_entry(prompt, run.source.stop_ids) for prompt in kept if prompt.row_id not in done]
        asked = [prompt for prompt in self.prompts if prompt.answer_ids is None]
        done = done & {prompt.row_id for prompt in asked}
        if len(done) == len(asked):
            return
        if not run.config.generate.server.url:
            trained = {row_id for row_id, split in self.splits.items() if split != TEST}
            caching = Caching(self.work / "corpus" / HIDDEN_STATES_FOLDER, plan["taps"], plan["cache_bytes"], trained)
            yield from answer_locally(run, asked, done, caching)
        elif run.process_group.is_main:
            yield from answer_remotely(run, asked, done)

    def _unfinished_recipe(self) -> dict[str, Any]:
        server = self.run.config.generate.server
        origin = "a server" if server.url else "specalign"
        return self.recipe | {inputs.ANSWERED_BY: origin, "generate.server.model": server.model}

    def _can_resume(self) -> bool:
        if not (self.work / _PLAN).exists() or not (self.work / "corpus").exists():
            return False
        stored, wanted = (
            migrate_recipe(read_versioned(self.work / _PLAN, CORPUS_VERSION)["recipe"]),
            self._unfinished_recipe(),
        )
        if not Journal(self.work / "answers").has_entries():
            return False
        return self.run.can_reuse(f"The unfinished corpus in {self.work}", stored, wanted, "run_dir or corpus.path")

    def _start(self, aux_layer_ids: list[int]) -> dict[str, Any]:
        if not self._can_resume():
            shutil.rmtree(self.work, ignore_errors=True)
            (self.work / "corpus").mkdir(parents=True)
            # The cache is only a convenience, and must leave room for the corpus and the checkpoints.
            budget = min(
                self.run.config.corpus.feature_cache_gb * 1e9, (free_bytes(self.work) - self.reserved_bytes) / 2
            )
            plan: dict[str, Any] = {"recipe": self._unfinished_recipe(), "taps": aux_layer_ids, "cache_bytes": budget}
        else:
            plan = read_versioned(self.work / _PLAN, CORPUS_VERSION)
            plan["recipe"] = migrate_recipe(plan["recipe"])
        plan["allows_text"] = plan.get("allows_text") or self.run.config.generate.server.allow_text
        write_json(self.work / _PLAN, plan | {"format_version": CORPUS_VERSION})
        return plan

    def _finish(self, journal: Journal, allows_text: bool) -> None:
        run, folder, server = self.run, self.work / "corpus", self.run.config.generate.server
        prompts, answered = {prompt.row_id: prompt for prompt in self.prompts}, journal.row_ids()
        require(
            len(prompts) - len(answered) <= (server.max_failed_rows if server.url else 0)
            and {self.splits[row_id] for row_id in answered} == set(self.splits.values()),
            f"Only {len(answered)} of {len(prompts)} answers are in {self.work}. Every rank must write to the same "
            "file system, and every split needs an answer. The same command resumes.",
        )
        rows = (self._row(prompts[entry.row_id], entry) for entry in journal.entries())
        origin = CorpusOrigin(
            target=run.source.identity(),
            recipe=self.recipe,
            settings=corpus_settings(run.config),
            reading=self.read_log.summary(),
            answered_by=("a server, text allowed" if allows_text else "a server") if server.url else "specalign",
            left_out=sorted(prompts.keys() - answered),
        )
        for place in (folder, folder / HIDDEN_STATES_FOLDER):
            remove_leftovers(place)
        write_corpus(folder, rows, origin)
        replace_folder(run.corpus_folder, folder)
        shutil.rmtree(self.work, ignore_errors=True)

    def _row(self, prompt: Prompt, entry: JournalEntry) -> Example:
        ids, mask = entry.prompt_ids + entry.answer_ids, [0] * len(entry.prompt_ids) + [1] * len(entry.answer_ids)
        return Example(
            entry.row_id, self.splits[entry.row_id], prompt.category, ids, mask, entry.finish_reason, prompt.key
        )

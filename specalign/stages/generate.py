"""stage=generate: the target answers the prompts."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specalign.data.corpus import FEATURES, Corpus, write_corpus
from specalign.data.features import FeatureWriter
from specalign.data.prompts import Conversation, Prompt, encode_prompts, read_conversations
from specalign.data.rows import Row
from specalign.data.splits import TEST, TRAIN, assign_splits
from specalign.decoding.batch import answer_batch
from specalign.errors import require
from specalign.files import bundled, digest, staged_folder
from specalign.stages.configuration import corpus_settings
from specalign.stages.run import Run, describe_changes
from specalign.target.model import FINAL

log = logging.getLogger(__name__)

_PROMPTS = "the prompts (data.path, data.max_rows)"


class Generate:
    """Making one reads the prompts and decides whether the corpus can be reused; `execute` does the work."""

    def __init__(self, run: Run, will_train: bool) -> None:
        self.run, data, corpus = run, run.config.data, run.corpus
        self.path = data.path or str(bundled("data") / "prompts.jsonl")
        require(
            corpus or not run.corpus_folder.exists() or not any(run.corpus_folder.iterdir()),
            f"{run.corpus_folder} holds files but no corpus manifest. Set corpus.path to a new or empty folder.",
        )
        conversations: list[Conversation] = []
        source_is_gone = Path(self.path).is_absolute() and not Path(self.path).exists()
        if corpus and source_is_gone and corpus.manifest["settings"]["data.path"] == data.path:
            log.warning("%s is gone, so the corpus is taken to be up to date with it.", self.path)
        else:
            conversations = read_conversations(self.path, data.max_rows, data.subset, data.split)
        self.recipe = self._recipe(conversations)
        self.is_needed = not (corpus and self._can_reuse(corpus, will_train))
        if self.is_needed:
            if not data.path:
                log.info("data.path is not set, so the bundled, model-written prompts are used.")
            self.prompts = encode_prompts(self.path, conversations, run.source.tokenizer, run.context_length)
            reserved = {prompt.key for prompt in run.eval_prompts}
            splits = assign_splits(self.prompts, data.held_out_fraction, data.max_held_out, reserved)
            self.splits = {prompt.row_id: split for prompt, split in zip(self.prompts, splits, strict=True)}

    def _can_reuse(self, corpus: Corpus, will_train: bool) -> bool:
        stage, what, stored = self.run.config.stage, f"The corpus in {corpus.folder}", dict(corpus.manifest["recipe"])
        if stage not in ("generate", "all"):
            # Another seed here asks for another drafter or evaluation, not for other answers.
            stored.pop("seed", None)
        if stage == "generate" or will_train:
            is_current = self.run.can_reuse(what, stored, self.recipe, "run_dir or corpus.path")
            foreign = [] if is_current else corpus.foreign_files()
            require(not foreign, f"{what} holds files that specalign did not write, such as {foreign[:3]}. Move them.")
            return is_current
        # A new corpus would orphan the very checkpoints that this command is about.
        prompts = stored.pop(_PROMPTS)
        changes = describe_changes(stored, self.recipe)
        require(
            not changes,
            f"{what} was made with other inputs:{changes}\nstage={stage} never replaces a corpus. Use another run_dir, "
            "or stage=all with overwrite=true.",
        )
        if prompts != self.recipe.get(_PROMPTS, prompts):
            log.warning("%s is used as it is, though %s have changed since.", what, _PROMPTS)
        return True

    def seen_keys(self) -> set[str]:
        """`Corpus.seen_keys`, as it will be once this stage has run."""
        if not self.is_needed:
            return Corpus(self.run.corpus_folder).seen_keys()
        return {prompt.key for prompt in self.prompts if self.splits[prompt.row_id] != TEST}

    def _recipe(self, conversations: Sequence[Conversation]) -> dict[str, Any]:
        """Whatever would change the corpus. A template may write the date, so its text counts, not its output."""
        config, source = self.run.config, self.run.source
        recipe: dict[str, Any] = {
            "the target (target.model's weights or config)": source.fingerprint,
            "the target's tokenizer": digest(source.tokenizer.get_vocab()),
            "the target's chat template": digest(source.tokenizer.chat_template),
            "the target's stop tokens": sorted(source.stop_ids),
            "data.held_out_fraction": config.data.held_out_fraction,
            "data.max_held_out": config.data.max_held_out,
            "generate.max_new_tokens": config.generate.max_new_tokens,
        }
        recipe |= {f"generate.{key}": value for key, value in asdict(self.run.sampling(config.generate)).items()}
        if conversations:
            recipe[_PROMPTS] = digest([asdict(conversation) for conversation in conversations])
        return recipe | ({"seed": config.seed} if config.generate.temperature else {})

    def execute(self, taps: Sequence[int]) -> None:
        run = self.run
        if not self.is_needed:
            log.info("generate: reusing the corpus in %s.", run.corpus_folder)
            return
        with run.tracker("generate") as tracker, staged_folder(run.corpus_folder) as folder:
            # The cache is only a convenience, and must leave room for the corpus and the checkpoints.
            budget = min(run.config.corpus.feature_cache_gb * 1e9, shutil.disk_usage(folder).free / 2)
            writer = FeatureWriter(folder / FEATURES, budget)
            rows, seconds = self._answer(writer, sorted({FINAL, *taps}))
            description = {
                "target": run.source.identity(),
                "recipe": self.recipe,
                "settings": corpus_settings(run.config),
            }
            write_corpus(folder, sorted(rows, key=lambda row: row.row_id), description)
            num_tokens = sum(sum(row.loss_mask) for row in rows)
            tracker.log(
                {"generate": {"rows": len(rows), "tokens": num_tokens, "tokens_per_second": num_tokens / seconds}}
            )
        log.info(
            "generate: %d answers, %d tokens (%d to train on) at %.0f tokens/s; %d answers hit the length limit. "
            "Hidden states are cached for %d rows.",
            len(rows),
            num_tokens,
            sum(sum(row.loss_mask) for row in rows if row.split == TRAIN),
            num_tokens / seconds,
            sum(row.finish_reason == "length" for row in rows),
            writer.num_rows,
        )

    def _answer(self, writer: FeatureWriter, taps: Sequence[int]) -> tuple[list[Row], float]:
        run, settings, target = self.run, self.run.config.generate, self.run.target
        # Longest first, so that a batch too large for memory fails at the start.
        ordered = sorted(self.prompts, key=lambda prompt: -len(prompt.token_ids))
        rows, started = [], time.perf_counter()
        budget = len(ordered) * settings.max_new_tokens
        with tqdm(total=budget, desc="generate", unit="token", smoothing=0, mininterval=1) as progress:
            for start in range(0, len(ordered), settings.batch_size):
                batch: list[Prompt] = ordered[start : start + settings.batch_size]
                answers = answer_batch(
                    target,
                    [prompt.token_ids for prompt in batch],
                    [int(digest([run.config.seed, prompt.row_id]), 16) for prompt in batch],
                    settings.max_new_tokens,
                    run.sampling(settings),
                    run.source.stop_ids,
                    () if writer.is_full else taps,
                    progress.update,
                )
                features = {}
                for prompt, answer in zip(batch, answers, strict=True):
                    split, ids = self.splits[prompt.row_id], prompt.token_ids + answer.token_ids
                    mask = [0] * len(prompt.token_ids) + [1] * len(answer.token_ids)
                    rows.append(Row(prompt.row_id, split, prompt.category, ids, mask, answer.finish_reason, prompt.key))
                    if split != TEST:
                        features[prompt.row_id] = answer.features
                writer.write(features)
        return rows, time.perf_counter() - started

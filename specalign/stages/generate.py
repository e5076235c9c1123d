"""stage=generate: has the target answer the prompts. The answers are the corpus that drafters are trained on."""

import logging
from collections.abc import Sequence

from specalign.data.corpus import Corpus
from specalign.data.splits import TRAIN
from specalign.drafters.registry import get_method
from specalign.generation.builder import CorpusBuilder
from specalign.generation.partial_corpus import PartialCorpus
from specalign.training.tracking import Tracker
from specalign.utils.errors import UserError, require
from specalign.workspace.reuse import can_reuse_corpus
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class GenerateStage:
    """Provides the corpus. The constructor decides whether the one on disk is reused, and `execute` does the work."""

    def __init__(self, run: Run, will_train: bool) -> None:
        self._run = run
        self._will_train = will_train
        corpus = run.corpus
        folder = run.corpus_folder
        require(
            corpus or not folder.exists() or not any(folder.iterdir()),
            f"{folder} holds files but no corpus manifest. Set corpus.path to a new or empty folder.",
        )

        # In a command that only evaluates or exports, a new corpus would invalidate the checkpoints that it is about.
        may_replace = will_train or run.config.stage_spec.makes_only_corpus
        is_reused = corpus is not None and can_reuse_corpus(run, corpus, may_replace=may_replace)
        self.builder = None if is_reused else CorpusBuilder(run)

    @property
    def is_needed(self) -> bool:
        """Whether this command writes the corpus."""
        return self.builder is not None

    def seen_among(self, keys: set[str]) -> set[str]:
        """Returns those of `keys` that are of training or validation prompts, once this stage has run."""
        return (self.builder or Corpus(self._run.corpus_folder)).seen_among(keys)

    def execute(self, aux_layer_ids: Sequence[int], reserved_bytes: float) -> None:
        """Builds the corpus unless it is reused. The caller holds the corpus's lock.

        `aux_layer_ids` are the layers that this command's drafters read. Their hidden states are cached, as far as
        that leaves `reserved_bytes` of disk free.
        """
        run = self._run
        if self.builder is None:
            log.info("generate: reusing the corpus in %s.", run.corpus_folder)
            if run.process_group.is_main:
                PartialCorpus(run.corpus_folder).remove_if_finished()
            return

        # The user's own vLLM need give only the layers that this command trains on.
        if not (run.config.vllm.url and self._will_train):
            aux_layer_ids = [*aux_layer_ids, *_likely_aux_layer_ids(run)]
        plan = self.builder.start(aux_layer_ids, reserved_bytes)
        with run.tracker("generate", self.builder.recipe) as tracker:
            tokens_per_second = self.builder.answer_prompts(plan)
            self.builder.finish(plan)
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

"""Describes the work that an estimate is for: the models, the size of the corpus, and the drafters to train."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from specalign.config.schema import Config
from specalign.data.prompt_table import PromptTable
from specalign.data.splits import num_held_out
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.registry import get_method
from specalign.target.source import ModelSource
from specalign.training.optimiser_choice import MUON, choose_optimiser
from specalign.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class CorpusSize:
    """Counts the examples and tokens of a corpus. The lengths are 0 for a corpus that is already on disk."""

    num_examples: int
    num_train_examples: int
    mean_prompt_length: float = 0
    max_prompt_length: int = 0
    answer_length: int = 0

    @property
    def num_tokens(self) -> float:
        return self.num_examples * (self.mean_prompt_length + self.answer_length)


def estimate_corpus_size(
    config: Config, sample: PromptTable | None, num_prompts: int, context_length: int, default_length: int = 0
) -> CorpusSize:
    """Estimates the corpus of `num_prompts` prompts from a sample of them. With none, they have `default_length`."""
    # The validation and test splits each take this many.
    held_out = num_held_out(num_prompts, config.data.held_out_fraction, config.data.max_held_out)

    prompt_lengths = sample.prompt_lengths() if sample else np.array([min(default_length, context_length // 2)])
    mean_prompt_length = float(prompt_lengths.mean())

    length_limit = min(config.generate.max_new_tokens, context_length - int(mean_prompt_length))
    kept_lengths = sample.kept_answer_lengths() if sample else np.zeros(1)
    answer_lengths = np.where(kept_lengths > 0, kept_lengths, length_limit)

    return CorpusSize(
        num_examples=num_prompts,
        num_train_examples=max(1, num_prompts - 2 * held_out),
        mean_prompt_length=mean_prompt_length,
        max_prompt_length=int(prompt_lengths.max()),
        answer_length=round(float(answer_lengths.mean())),
    )


@dataclass(frozen=True)
class PlannedDrafter:
    """Describes one drafter that the run will train."""

    name: str
    method: str
    sizes: MemoryEstimate  # counts of weights and activations, not bytes
    aux_layer_ids: Sequence[int]


def plan_drafters(
    config: Config, methods_by_name: Mapping[str, str], target: ModelSource, draft: ModelSource | None
) -> list[PlannedDrafter]:
    """Asks each drafter's method for its sizes, which also checks the method's settings against the models."""
    drafters = []
    for name, method_name in methods_by_name.items():
        method = get_method(method_name)
        settings = config.method(method_name)
        draft_model = draft if settings.needs_draft_model else None

        aux_layer_ids = method.prepare(settings, target, draft_model)
        sizes = method.estimate_memory(settings, target, draft_model)
        drafters.append(PlannedDrafter(name, method_name, sizes, aux_layer_ids))
    return drafters


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    """Holds all that the memory and disk estimates read, except the hardware."""

    config: Config
    target: ModelSource
    corpus: CorpusSize
    drafters: Sequence[PlannedDrafter]
    draft: ModelSource | None = None  # the draft model, which is also evaluated untrained

    def schedule(self, drafter: PlannedDrafter) -> Schedule:
        """Returns the drafter's training schedule. Its seed does not affect any size."""
        method_settings = self.config.method(drafter.method)
        num_rows = max(1, round(self.config.train.data_fraction * self.corpus.num_train_examples))
        return Schedule(self.config.train, method_settings, num_rows, seed=0)

    def num_muon_weights(self, drafter: PlannedDrafter) -> int:
        train = self.config.train
        choice = choose_optimiser(train, get_method(drafter.method), is_warm_start=bool(train.warm_start))
        return drafter.sizes.hidden_matrices if choice.name == MUON else 0

    def num_checkpoints(self, drafter: PlannedDrafter) -> int:
        """Returns how many checkpoints the drafter has when its training ends."""
        schedule = self.schedule(drafter)
        num_saved = math.ceil(schedule.num_steps / schedule.save_every)

        num_kept = self.config.train.keep_checkpoints
        if not num_kept:
            return num_saved
        return min(num_saved, num_kept + 1)  # the best checkpoint is kept too

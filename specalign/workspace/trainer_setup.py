"""Builds the trainer of one drafter from a run's target and corpus, and restores it from a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from safetensors.torch import load_file

from specalign.data.batches import Batch, make_batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.table import ExampleTable
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.vocabulary import count_tokens, rank_by_count
from specalign.drafters.formats.manifest import RESUME
from specalign.drafters.method import Method
from specalign.drafters.stored import StoredDrafter
from specalign.target.head import TargetHead
from specalign.training.checkpoints import STATE
from specalign.training.loop import Trainer, TrainingProgress
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# A method may fit its initial weights to a sample of the training examples.
_NUM_SAMPLE_EXAMPLES = 16
_NUM_SAMPLE_ANSWER_TOKENS = 128  # of each example
_MAX_SAMPLE_TOKENS = 65536  # with the padding, since the sample is one batch


def build_trainer(
    run: Run,
    method: Method,
    examples: ExampleTable,
    head: TargetHead,
    hidden_states: HiddenStateSource,
    resumed: StoredDrafter | None = None,
    warm_start: StoredDrafter | None = None,
) -> Trainer:
    """Builds a drafter of this method, in the shape of any `resumed` one, and its trainer. Every rank calls it."""
    torch.manual_seed(run.config.seed)
    settings = run.config.method(method.name)
    if resumed:
        recipe = resumed.manifest.recipe
        earlier = {
            key: value for key, value in settings.values_before_added.items() if f"{method.name}.{key}" not in recipe
        }
        if earlier:
            log.info("%s began before these settings existed, so it resumes with %s.", resumed.name, earlier)
            settings = replace(settings, **earlier)

    draft = run.draft if settings.needs_draft_model else None
    token_counts = count_tokens(examples.answer_tokens(), head.vocab_size)
    ranking = rank_by_count(token_counts)

    def make_sample_batch(aux_layer_ids: Sequence[int]) -> Batch:
        # One rank may find a stored record damaged, and run a sharded target alone.
        with hidden_states.independent_passes():
            return make_batch(sample_for_fitting(examples), aux_layer_ids, hidden_states)

    context = BuildContext(
        target=head,
        draft=draft,
        ranking=ranking,
        sample=make_sample_batch,
        start=warm_start.folder if warm_start else None,
        resumed_config=resumed.config if resumed else None,
        num_seen_tokens=int(token_counts.count_nonzero()),
        num_answer_tokens=int(token_counts.sum()),
    )
    module = method.build(settings, context)
    return Trainer(
        method,
        module,
        head,
        hidden_states,
        run.config.train,
        ranking,
        run.process_group,
        is_warm_start=warm_start is not None,
    )


def restore_trainer(trainer: Trainer, checkpoint: StoredDrafter) -> None:
    """Gives the trainer the weights, optimiser state and progress of a resumable checkpoint."""
    manifest = checkpoint.manifest
    progress = TrainingProgress(
        step=manifest.step,
        skipped_steps=manifest.skipped_steps,
        skipped_in_a_row=manifest.skipped_in_a_row,
    )
    trainer.restore(load_file(checkpoint.folder / RESUME / STATE), progress)


def sample_for_fitting(examples: ExampleTable) -> list[Example]:
    """Returns a few evenly spaced examples, with their answers cut short."""
    stride = max(1, len(examples) // _NUM_SAMPLE_EXAMPLES)
    spaced = examples[::stride][:_NUM_SAMPLE_EXAMPLES]
    sample = [example.truncated(len(example.prompt_ids) + _NUM_SAMPLE_ANSWER_TOKENS) for example in spaced]

    longest = max(example.num_inputs for example in sample)
    return sample[: max(1, _MAX_SAMPLE_TOKENS // longest)]

"""Makes on-policy batches, in which the draft model writes the answers and the target labels them."""

from dataclasses import replace

import torch

from specalign.data.batches import Batch, make_batch
from specalign.data.example import Example
from specalign.decoding.generate import generate_plain
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.drafters.common.scoring import LossContext
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.utils.digests import derive_seed


@torch.no_grad()
def drafted_batch(draft: ModelRunner, batch: Batch, context: LossContext) -> Batch:
    """Returns a batch of the same prompts, with answers that the draft model samples.

    Each label is the target's greedy token at that position.
    """
    # Autocast would cache its copies of the weights, which have no gradient here, and reuse them in the training pass.
    with torch.autocast(context.target.device.type, enabled=False):
        examples = _with_sampled_answers(draft, batch, context)
        sampled_batch = make_batch(examples, aux_layer_ids=(), source=context.source.without_store())

        final_states = sampled_batch.at_labels(sampled_batch.hidden_states[FINAL_LAYER_ID])
        labels = [context.target.logits(chunk).argmax(-1) for chunk in final_states.split(context.chunk_size)]
        return replace(sampled_batch, labels=torch.cat(labels))


def _with_sampled_answers(draft: ModelRunner, batch: Batch, context: LossContext) -> list[Example]:
    """Replaces each example's answer with one that the draft model samples, no longer than the stored answer."""
    examples = list(batch.examples)
    sampling = SamplingParams(temperature=1.0)
    stop_ids = context.target.source.stop_ids
    requests = [
        Request(example.prompt_ids, max(1, length), sampling, stop_ids, seed=derive_seed(context.seed, example.row_id))
        for example, length in zip(examples, batch.labels_per_example, strict=True)
    ]

    draft.choose_attention()
    for index, output in generate_plain(draft, requests, batch_size=len(requests)):
        example = examples[index]
        input_ids = example.prompt_ids + output.token_ids[: batch.labels_per_example[index]]
        examples[index] = replace(example.truncated(len(input_ids)), input_ids=input_ids)
    return examples

"""The draft writes the answers, and the target scores them."""

from dataclasses import replace

import torch

from specalign.data.batches import Batch, make_batch
from specalign.decoding.plain_batch import PlainRequest, generate_plain
from specalign.decoding.sampling import SamplingParams
from specalign.drafters.common.scoring import LossContext
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.utils.files import derive_seed


@torch.no_grad()
def drafted_batch(draft: ModelRunner, batch: Batch, context: LossContext) -> Batch:
    """The same prompts, with answers that the draft samples, none longer than the target's.

    Each label is what the target would have written there.
    """
    target, rows, lengths = context.target, batch.examples, batch.labels_per_example
    requests = [PlainRequest(row.prompt_ids, derive_seed(context.seed, row.row_id)) for row in rows]
    # Autocast would keep its copies of the weights, which have no gradient here, for the training pass.
    with torch.autocast(target.device.type, enabled=False):
        for index, answer in generate_plain(
            draft, requests, len(rows), max(lengths), SamplingParams(1.0), target.source.stop_ids
        ):
            ids = rows[index].prompt_ids + answer.token_ids[: lengths[index]]
            rows[index] = replace(rows[index].truncated(len(ids)), input_ids=ids)
        batch = make_batch(rows, (), context.source.without_store())
        chunks = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]).split(context.chunk_size)
        return replace(batch, labels=torch.cat([target.logits(chunk).argmax(-1) for chunk in chunks]))

"""Runs the target over prompts, in chunks, so that a long prompt needs no more working memory than a short one."""

from collections import abc

from torch import Tensor

from specalign.decoding.batch import Batch
from specalign.decoding.round import forward_and_store
from specalign.decoding.scheduler import prefill_chunk_size
from specalign.target.model_output import NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step


def prefill_shared_prefix(
    target: ModelRunner, prefix: list[int], num_slots: int, aux_layer_ids: abc.Sequence[int]
) -> None:
    """Runs the target over the tokens that every prompt starts with, and copies the result to every slot."""
    first_slot = Slots(target.tensor([0]), width=len(prefix), first=0)
    target.cache.clear(first_slot.indices, start=0)
    _forward_in_chunks(target, [prefix], first_slot, aux_layer_ids, start=0, needs_logits=False)
    target.cache.share_prefix(len(prefix), num_slots)


def prefill_prompts(target: ModelRunner, batch: Batch, prefix_length: int, aux_layer_ids: abc.Sequence[int]) -> Tensor:
    """Runs the target over the prompts after their shared prefix. Returns the last logits [batch, 1, vocabulary]."""
    slots = batch.slots(num_new_entries=0)
    target.cache.clear(slots.indices, start=prefix_length)
    prompts = [sequence.request.prompt for sequence in batch.sequences]
    return _forward_in_chunks(target, prompts, slots, aux_layer_ids, start=prefix_length, needs_logits=True)


def _forward_in_chunks(
    target: ModelRunner,
    prompts: list[list[int]],
    slots: Slots,
    aux_layer_ids: abc.Sequence[int],
    start: int,
    needs_logits: bool,
) -> Tensor:
    """Runs over the prompts from position `start` on. Several prompts must fit in one chunk together."""
    longest = max(len(prompt) for prompt in prompts)
    chunk_size = prefill_chunk_size(target.device.type)

    for chunk_start in range(start, longest, chunk_size):
        chunk_end = min(chunk_start + chunk_size, longest)
        width = chunk_end - chunk_start
        rows = [prompt[chunk_start:chunk_end] for prompt in prompts]
        # No token attends to the padding after it.
        tokens = target.tensor([row + row[-1:] * (width - len(row)) for row in rows])

        logits_at: slice | Tensor = NO_POSITIONS
        if needs_logits and chunk_end == longest:
            logits_at = target.tensor([index * width + len(row) - 1 for index, row in enumerate(rows)])

        step = chain_step(slots._replace(width=chunk_end), target.tensor([chunk_start] * len(rows)), width)
        logits = forward_and_store(target, tokens, step, aux_layer_ids, logits_at)
    return logits

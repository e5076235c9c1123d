"""Decodes many prompts without speculation, with continuous batching, and collects the target's hidden states.

Each running sequence has a slot, which is a row of the batch's KV cache. Rows are padded on the left, so all of them
end at the same position. When a sequence finishes, the next prefilled prompt is copied into its slot.
"""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.target.batch_cache import BatchCache
from specalign.target.cache import KVCache
from specalign.target.hidden_states import HiddenStates
from specalign.target.model_output import NO_POSITIONS
from specalign.target.runner import ModelRunner

# A prompt shares a prefill with a longer one only if at most this fraction of its row is then padding.
_MAX_PADDING_FRACTION = 0.05


@dataclass(frozen=True)
class PlainRequest:
    """Asks for a continuation of one prompt, and for the hidden states of the layers `aux_layer_ids`."""

    prompt: list[int]
    seed: int = 0  # one for each request, so that its output does not depend on the rest of the batch
    aux_layer_ids: abc.Sequence[int] = ()


@dataclass(frozen=True)
class PlainOutput:
    """Holds the tokens generated for a request, and the hidden states that it asked for."""

    token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    # Each [prompt tokens + output tokens - 1, width], on the CPU. The target never runs on the last token.
    hidden_states: HiddenStates


@dataclass
class _PlainSequence:
    """Tracks a request while it is being decoded."""

    request_index: int
    token_ids: list[int]  # the prompt, then the output; the KV cache holds all but the last
    hidden_state_parts: dict[int, list[Tensor]]  # by layer id, each [positions, width]
    # One random number for each token that may still be generated. The next to be used is the last.
    uniforms: list[float] = field(default_factory=list)


class _PrefilledSequence(NamedTuple):
    """Holds a sequence that is waiting for a slot, and says where its prompt's keys and values are."""

    sequence: _PlainSequence
    kv_cache: KVCache
    cache_row: int


def prefill_rows(batch_size: int) -> int:
    """Returns the most prompts that are prefilled together. They then wait for slots in a separate KV cache."""
    return max(1, batch_size // 8)


@torch.inference_mode()
def generate_plain(
    target: ModelRunner,
    requests: abc.Sequence[PlainRequest],
    batch_size: int,
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_ids: abc.Collection[int],
    on_progress: abc.Callable[[int], object] = lambda _: None,
) -> abc.Iterator[tuple[int, PlainOutput]]:
    """Yields each request's index and output, as the request finishes.

    `on_progress` is called with counts of tokens that add up to `max_new_tokens` for each request. The tokens that a
    request did not need are counted when it finishes.
    """
    if not requests:
        return

    prefiller = _Prefiller(target, requests, max_batch_size=prefill_rows(batch_size))
    waiting = iter(prefiller)
    num_slots = min(batch_size, len(requests))
    max_prompt_length = max(len(request.prompt) for request in requests)
    kv_cache = BatchCache(prefiller.prefix_cache, num_slots, 0, max_prompt_length)
    kv_cache.rollback(max_prompt_length - 1)

    def admit_next(slot: int) -> _PlainSequence | None:
        """Moves the next waiting sequence into a slot, and returns it. Returns None if none is waiting."""
        prefilled = next(waiting, None)
        if prefilled is None:
            return None
        sequence = prefilled.sequence
        kv_cache.put_row(slot, prefilled.kv_cache, prefilled.cache_row, len(sequence.token_ids) - 1)
        sampler = Sampler(sampling, target.device, requests[sequence.request_index].seed)
        sequence.uniforms = sampler.uniforms(max_new_tokens).tolist()[::-1]
        return sequence

    slots = [admit_next(slot) for slot in range(batch_size)]
    running = [sequence for sequence in slots if sequence is not None]
    while running:
        kv_cache.keep_last(max(len(sequence.token_ids) for sequence in running) - 1)
        _decode_step(target, running, kv_cache, sampling)
        on_progress(len(running))

        slots = list(running)
        for slot, sequence in enumerate(running):
            if finish_reason := _finish_reason(sequence, stop_ids, target.context_length):
                on_progress(len(sequence.uniforms))
                yield sequence.request_index, _make_output(sequence, requests[sequence.request_index], finish_reason)
                slots[slot] = admit_next(slot)
        running = _drop_empty_slots(slots, kv_cache)


def _decode_step(
    target: ModelRunner, sequences: list[_PlainSequence], kv_cache: BatchCache, sampling: SamplingParams
) -> None:
    """Runs one forward pass, and appends a token and its input's hidden states to every sequence."""
    input_ids = target.tensor([sequence.token_ids[-1] for sequence in sequences])[:, None]
    positions = target.tensor([len(sequence.token_ids) - 1 for sequence in sequences])[:, None]
    # False at the padding on the left of each row.
    attention_mask = torch.arange(kv_cache.length + 1, device=target.device) >= kv_cache.length - positions
    aux_layer_ids = sorted({layer_id for sequence in sequences for layer_id in sequence.hidden_state_parts})
    output = target(input_ids, kv_cache, aux_layer_ids=aux_layer_ids, positions=positions, mask=attention_mask.long())

    logits = output.logits[:, 0]
    if sampling.repetition_penalty != 1.0:
        seen_token_ids = _pad_right(target, [sequence.token_ids for sequence in sequences])
        logits = sampling.apply_repetition_penalty(logits, seen_token_ids)
    uniforms = torch.tensor([sequence.uniforms.pop() for sequence in sequences], device=target.device)
    next_token_ids = sampling.sample(logits, uniforms)

    hidden_states = {layer_id: states.cpu() for layer_id, states in output.hidden_states.items()}
    for slot, token_id in enumerate(next_token_ids.tolist()):
        sequence = sequences[slot]
        sequence.token_ids.append(token_id)
        for layer_id, parts in sequence.hidden_state_parts.items():
            parts.append(hidden_states[layer_id][slot])


def _finish_reason(sequence: _PlainSequence, stop_ids: abc.Collection[int], context_length: int) -> str | None:
    if sequence.token_ids[-1] in stop_ids:
        return "stop"
    reached_max_new_tokens = not sequence.uniforms
    if reached_max_new_tokens or len(sequence.token_ids) >= context_length:
        return "length"
    return None


def _make_output(sequence: _PlainSequence, request: PlainRequest, finish_reason: str) -> PlainOutput:
    hidden_states = {layer_id: torch.cat(parts) for layer_id, parts in sequence.hidden_state_parts.items()}
    return PlainOutput(sequence.token_ids[len(request.prompt) :], finish_reason, hidden_states)


def _drop_empty_slots(slots: list[_PlainSequence | None], kv_cache: BatchCache) -> list[_PlainSequence]:
    """Shrinks the batch to its occupied slots, and returns their sequences in the new order.

    Each gap is filled from the end of the batch, so that as few rows of the KV cache as possible are copied.
    """
    occupied = {slot: sequence for slot, sequence in enumerate(slots) if sequence is not None}
    new_size = len(occupied)
    slots_to_move = (slot for slot in occupied if slot >= new_size)
    old_slots = [slot if slot in occupied else next(slots_to_move) for slot in range(new_size)]

    if new_size < len(slots):
        kv_cache.keep_rows(old_slots)
    return [occupied[slot] for slot in old_slots]


class _Prefiller:
    """Prefills prompts in small batches, as they are needed. A prefix that all prompts share is prefilled only once.

    A prompt's last token is left for its first decode step, so a prefill computes no logits.
    """

    def __init__(self, target: ModelRunner, requests: abc.Sequence[PlainRequest], max_batch_size: int) -> None:
        self._target = target
        self._requests = requests
        self._max_batch_size = max_batch_size
        self._aux_layer_ids = sorted({layer_id for request in requests for layer_id in request.aux_layer_ids})

        self._prefix_length = _common_prefix_length([request.prompt[:-1] for request in requests])
        # With no shared prefix, one token is still run, because other caches take their shape from this one.
        prefix = requests[0].prompt[: max(self._prefix_length, 1)]
        self.prefix_cache = KVCache()
        self._prefix_hidden_states = self._forward([prefix], self.prefix_cache)

    def __iter__(self) -> abc.Iterator[_PrefilledSequence]:
        prefix_length = self._prefix_length
        for request_indices in self._batches():
            suffixes = [self._requests[index].prompt[prefix_length:-1] for index in request_indices]
            max_suffix_length = len(suffixes[0])
            kv_cache = BatchCache(self.prefix_cache, len(suffixes), prefix_length, max_suffix_length)
            suffix_hidden_states = self._forward(suffixes, kv_cache) if max_suffix_length else {}

            for cache_row, request_index in enumerate(request_indices):
                request = self._requests[request_index]
                suffix_length = len(suffixes[cache_row])
                parts = {}
                for layer_id in request.aux_layer_ids:
                    parts[layer_id] = [self._prefix_hidden_states[layer_id][0, :prefix_length]]
                    if suffix_length:
                        parts[layer_id].append(suffix_hidden_states[layer_id][cache_row, :suffix_length])

                sequence = _PlainSequence(request_index, list(request.prompt), parts)
                yield _PrefilledSequence(sequence, kv_cache, cache_row)

    def _batches(self) -> abc.Iterator[list[int]]:
        """Yields the indices of the requests, in batches of similar length.

        The longest come first. A new sequence then always fits the slot of a finished one, and a lack of memory shows
        at the start.
        """
        lengths = [len(request.prompt) - self._prefix_length for request in self._requests]
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if batch:
                min_length = (1 - _MAX_PADDING_FRACTION) * lengths[batch[0]]
                if len(batch) == self._max_batch_size or lengths[index] < min_length:
                    yield batch
                    batch = []
            batch.append(index)
        yield batch

    def _forward(self, token_lists: list[list[int]], kv_cache: KVCache) -> HiddenStates:
        """Adds the tokens to `kv_cache`, and returns their hidden states on the CPU."""
        # No token attends to the padding after it, so no mask is needed.
        input_ids = _pad_right(self._target, token_lists)
        output = self._target(input_ids, kv_cache, aux_layer_ids=self._aux_layer_ids, logits_at=NO_POSITIONS)
        return {layer_id: states.cpu() for layer_id, states in output.hidden_states.items()}


def _common_prefix_length(token_lists: list[list[int]]) -> int:
    length = 0
    for tokens_at_position in zip(*token_lists, strict=False):
        if len(set(tokens_at_position)) > 1:
            break
        length += 1
    return length


def _pad_right(target: ModelRunner, token_lists: list[list[int]]) -> Tensor:
    """Returns [rows, longest length]. A row is padded with its first token, so the repetition penalty is unaffected."""
    width = max(len(token_ids) for token_ids in token_lists)
    flattened = []
    for token_ids in token_lists:
        flattened += token_ids
        flattened += token_ids[:1] * (width - len(token_ids))
    return target.tensor(flattened).view(-1, width)

"""Times the target's forward passes and the drafters' levels, for the cost model.

Every figure is the median of several trials. The fastest would flatter speculation: on a shared machine, a pass over
many tokens is slowed more often than a pass over one, which only waits for memory.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from specalign.decoding.batch import Batch, RoundInputs
from specalign.decoding.drafter_runner import DrafterCall
from specalign.decoding.known_texts import KnownTexts
from specalign.decoding.policies.cost_model import DraftCost, TargetCost
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import LARGEST_TREE, LONGEST_CHAIN, LONGEST_RECURRENT_CHAIN
from specalign.kernels.graphs import Graphs
from specalign.target.cache import SlotCache
from specalign.target.model_output import NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Slots, chain_step

log = logging.getLogger(__name__)

# The numbers of tokens with which a forward pass is timed.
_PASS_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13, 16, 24, 32, 64, 128, 256, 512, 1024)
# A recurrent model stores a state for each token of a pass, so it is timed only up to this size.
_MAX_RECURRENT_PASS_SIZE = 16
# Every size up to this one is always timed. It is also the larger of the two sizes that are timed with a long context.
_WIDE_PASS_SIZE = 8
# Once a pass takes this many times as long as the fastest, larger ones are not timed, but extrapolated linearly.
_MAX_SLOWDOWN = 5
# The number of cached tokens with which the cost of attention is timed.
_LONG_CONTEXT_LENGTH = 1024

# A drafter is timed on a prompt of this many tokens.
_DRAFT_PROMPT_LENGTH = 32
# The number of levels that it then drafts after the first.
_NUM_FURTHER_LEVELS = 3
# The size of the batch with which its first level is timed again.
_DRAFT_BATCH_SIZE = 8

_NUM_TRIALS = 5
# A timing was disturbed if its median trial is slower than its fastest by more than this factor.
_DISTURBED_RATIO = 1.3


@torch.inference_mode()
def measure_target_cost(target: ModelRunner) -> TargetCost:
    """Times the target's forward pass over several numbers of tokens, and with a short and a long context."""
    max_length = target.context_length // 2
    long_context = min(_LONG_CONTEXT_LENGTH, max_length)
    # Attention takes the same time whatever the cache holds, so it is never filled.
    pass_sizes = [size for size in _PASS_SIZES if size <= _MAX_RECURRENT_PASS_SIZE or not target.is_recurrent]
    cache = SlotCache(target.device, 1, capacity=long_context + max(pass_sizes), max_pass_tokens=max(pass_sizes))
    graphs = Graphs(target.capture)

    def greedy_tokens(tokens: Tensor, slots: Slots, lengths: Tensor) -> Tensor:
        return target.forward_step(tokens, cache, chain_step(slots, lengths, tokens.shape[1])).logits.argmax(-1)

    def forward_pass(context_length: int, num_tokens: int) -> Callable[[], object]:
        tokens = target.tensor([_dummy_tokens(target, num_tokens)])
        slots = Slots(target.tensor([0]))
        if not graphs.is_on:
            slots = slots._replace(width=context_length + num_tokens, first=0)
        return partial(graphs.run, greedy_tokens, tokens, slots, target.tensor([context_length]))

    # This eager pass allocates the cache.
    greedy_tokens(target.tensor([[0]]), Slots(target.tensor([0])), target.tensor([0]))

    # A first, rough timing decides which sizes are worth timing properly. With CUDA graphs it takes two trials, since
    # the first captures the graph.
    num_rough_trials = 2 if target.capture else 1
    sizes: list[int] = []
    rough_seconds: list[float] = []
    for size in pass_sizes:
        if size > max_length:
            break
        if size > _WIDE_PASS_SIZE and rough_seconds[-1] >= _MAX_SLOWDOWN * min(rough_seconds):
            break
        sizes.append(size)
        rough_seconds.append(min(_time_once(target, forward_pass(1, size)) for _ in range(num_rough_trials)))

    wide_size = min(_WIDE_PASS_SIZE, max_length)
    passes = [forward_pass(1, size) for size in sizes]
    passes.append(forward_pass(long_context, 1))
    passes.append(forward_pass(long_context, wide_size))
    *short_seconds, long_single_seconds, long_wide_seconds = _time_interleaved(target, passes)

    # A pass cannot really be slower than a larger one, so each time is lowered to the least of those after it.
    seconds = np.minimum.accumulate(short_seconds[::-1])[::-1].tolist()

    # The time that a cached token adds is linear in the pass's size, and the two long passes give it at two sizes.
    single_per_cached_token = (long_single_seconds - seconds[0]) / long_context
    wide_per_cached_token = (long_wide_seconds - seconds[wide_size - 1]) / long_context
    seconds_per_attended_pair = max(0.0, wide_per_cached_token - single_per_cached_token) / max(1, wide_size - 1)
    seconds_per_cached_token = max(0.0, single_per_cached_token - seconds_per_attended_pair)
    return TargetCost(
        token_counts=sizes,
        seconds=seconds,
        seconds_per_cached_token=seconds_per_cached_token,
        seconds_per_attended_pair=seconds_per_attended_pair,
    )


@torch.inference_mode()
def measure_draft_cost(target: ModelRunner, proposer: Proposer) -> DraftCost:
    """Times a drafter's prefill, the first level of its draft and each further level, and then a batch."""
    depth = min(1 + _NUM_FURTHER_LEVELS, proposer.max_depth)
    largest = LARGEST_TREE if proposer.drafts_trees and target.reads_are_free else LONGEST_CHAIN
    if target.is_recurrent or proposer.is_recurrent:
        largest = LONGEST_RECURRENT_CHAIN
    length = max(2, min(_DRAFT_PROMPT_LENGTH, target.context_length - depth - 1))
    text = _dummy_tokens(target, length)  # its last token stands for the first generated one
    num_sequences = 1 if proposer.batch_unsupported_reason else _DRAFT_BATCH_SIZE

    output = target(target.tensor([text]), aux_layer_ids=proposer.aux_layer_ids, logits_at=NO_POSITIONS)
    hidden_states = {layer_id: states[0] for layer_id, states in output.hidden_states.items()}
    request = Request(text[:-1], max_new_tokens=depth + 2, sampling=SamplingParams())
    # A drafter may share the target's cache.
    target.cache.prepare(num_sequences, length + depth, max_pass_tokens=depth)
    requests = [*[request] * num_sequences, replace(request, prompt=text[:1])]
    known = KnownTexts(target, proposer, requests, [text] * len(requests), [hidden_states] * len(requests), largest)
    drafter = known.drafter
    graphs = Graphs(None if proposer.capture_unsupported_reason else target.capture)

    def draft_tokens(call: DrafterCall, inputs: RoundInputs) -> Tensor:
        expansion_policy = _expand_best_node if target.reads_are_free else None
        return drafter.draft(call, inputs, needs_confidences=True, expansion_policy=expansion_policy).tokens

    def drafting(batch_size: int, num_levels: int) -> Callable[[], object]:
        batch = Batch(known.sequences[:batch_size], target.device, is_captured=graphs.is_on)
        drafter.start(batch.sequences)
        call = drafter.prepare(batch, largest.at_most(num_levels))
        draft_once = partial(graphs.run, draft_tokens, call, batch.inputs(num_levels, num_levels))
        draft_once()  # captures its graph
        return draft_once

    # The difference of two prefills leaves out the fixed time of a pass, which is nearly all of it on a GPU.
    prefills = [partial(drafter.start, known.sequences[-1:]), partial(drafter.start, known.sequences[:1])]
    timed: list[Callable[[], object]] = [*prefills, drafting(1, 1), drafting(1, depth), drafting(num_sequences, 1)]
    # In a round, a pass of the target has just pushed the drafter and the interpreter out of the processor's caches.
    target_pass = partial(target, target.tensor([text[:1]]), logits_at=NO_POSITIONS)
    seconds = _time_interleaved(target, timed, before_each=target_pass)
    short_prefill, long_prefill, first_level_seconds, draft_seconds, batch_seconds = seconds

    for sequence in known.sequences:
        proposer.finish(sequence)
    for cache in filter(None, [target.cache, proposer.cache]):
        cache.release()

    return DraftCost(
        first_level_seconds=first_level_seconds,
        next_level_seconds=max(0.0, draft_seconds - first_level_seconds) / max(1, depth - 1),
        catch_up_seconds=max(0.0, long_prefill - short_prefill) / max(1, length - 2),
        extra_row_share=max(0.0, batch_seconds / first_level_seconds - 1) / max(1, num_sequences - 1),
    )


def _expand_best_node(confidences: Tensor) -> Tensor:
    return confidences.flatten(1).argmax(1, keepdim=True)


def _dummy_tokens(target: ModelRunner, length: int) -> list[int]:
    """Returns varied token ids, because a mixture of experts reads more weights for tokens that differ."""
    prime_stride = 7919
    return [(prime_stride * index + 1) % target.vocab_size for index in range(length)]


def _time_once(target: ModelRunner, function: Callable[[], object]) -> float:
    """Returns the seconds that a function takes, including the work that it queues on the device."""
    target.wait()
    start_time = time.perf_counter()
    function()
    target.wait()
    return time.perf_counter() - start_time


def _time_interleaved(
    target: ModelRunner, functions: Sequence[Callable[[], object]], before_each: Callable[[], object] = lambda: None
) -> list[float]:
    """Returns each function's median time. They take turns, so that a busy moment cannot spoil all trials of one."""
    trials_by_function: list[list[float]] = [[] for _ in functions]
    for _ in range(_NUM_TRIALS):
        for function, trials in zip(functions, trials_by_function, strict=True):
            before_each()
            trials.append(_time_once(target, function))

    num_disturbed = sum(np.median(trials) > _DISTURBED_RATIO * min(trials) for trials in trials_by_function)
    if num_disturbed > len(functions) / 2:
        log.warning(
            "The machine was busy, so these timings may mislead the adaptive draft policy. Delete their file to have "
            "them taken again."
        )
    return [float(np.median(trials)) for trials in trials_by_function]

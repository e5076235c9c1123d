"""Times the target's forward passes and the drafters' levels, for the cost model.

Other programs can only add time to a measurement, so every figure is the fastest of several trials.
"""

import bisect
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from specalign.decoding.policies.cost_model import DraftCost, TargetCost
from specalign.decoding.proposer import Proposer
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import LARGEST_TREE, LONGEST_CHAIN
from specalign.target.cache import KVCache
from specalign.target.model_output import NO_POSITIONS
from specalign.target.packed_cache import prefill
from specalign.target.runner import ModelRunner
from specalign.target.static_cache import make_cache

log = logging.getLogger(__name__)

# The numbers of tokens with which a forward pass is timed.
_PASS_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13, 16, 24, 32, 64, 128, 256)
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

_MIN_TRIALS = 4
_MAX_TRIALS = 12
# A timing is stable once its second fastest trial is within this factor of its fastest.
_STABLE_RATIO = 1.05
# A timing was disturbed if its median trial is slower than its fastest by more than this factor.
_DISTURBED_RATIO = 1.3


@torch.inference_mode()
def measure_target_cost(target: ModelRunner) -> TargetCost:
    """Times the target's forward pass over several numbers of tokens, and with a short and a long context."""
    kv_cache = make_cache(target.capture)
    prefill(target, _dummy_tokens(target, 1), kv_cache, (), NO_POSITIONS)
    max_length = target.context_length // 2

    def forward_pass(context_length: int, num_tokens: int) -> Callable[[], None]:
        return partial(_forward, target, kv_cache, context_length, num_tokens)

    # A first, rough timing decides which sizes are worth timing properly. With CUDA graphs it takes two trials, since
    # the first captures the graph.
    num_rough_trials = 2 if target.capture else 1
    sizes: list[int] = []
    rough_seconds: list[float] = []
    for size in _PASS_SIZES:
        if size > max_length:
            break
        if size > _WIDE_PASS_SIZE and rough_seconds[-1] >= _MAX_SLOWDOWN * min(rough_seconds):
            break
        sizes.append(size)
        rough_seconds.append(min(_time_once(target, forward_pass(1, size)) for _ in range(num_rough_trials)))

    long_context = min(_LONG_CONTEXT_LENGTH, max_length)
    wide_size = min(_WIDE_PASS_SIZE, max_length)
    passes = [forward_pass(1, size) for size in sizes]
    passes.append(forward_pass(long_context, 1))
    passes.append(forward_pass(long_context, wide_size))
    *short_seconds, long_single_seconds, long_wide_seconds = _time_interleaved(target, passes)

    # A pass cannot really be slower than a larger one, so each time is lowered to the least of those after it.
    fastest_seconds = np.minimum(short_seconds, rough_seconds)
    seconds = np.minimum.accumulate(fastest_seconds[::-1])[::-1].tolist()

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
    """Times a drafter's prefill, the first level of its draft, and each further level."""
    length = max(2, min(_DRAFT_PROMPT_LENGTH, target.context_length - _NUM_FURTHER_LEVELS - 2))
    token_ids = _dummy_tokens(target, length)
    prompt = token_ids[:-1]  # the last token stands for the first generated one
    output = prefill(target, prompt, target.request_cache, proposer.aux_layer_ids, NO_POSITIONS)
    start_hidden_states = {layer_id: states[0, :-1] for layer_id, states in output.hidden_states.items()}
    draft_hidden_states = {layer_id: states[0, -1:] for layer_id, states in output.hidden_states.items()}

    shape = LARGEST_TREE if proposer.drafts_trees else LONGEST_CHAIN
    shape = shape.at_most(proposer.max_depth)
    level_end_times: list[float] = []

    def record_level(confidences: list[list[float]]) -> list[int]:
        # Levels are timed one by one, because a short interval is more often undisturbed.
        level_end_times.append(time.perf_counter())
        return [0] if len(level_end_times) <= _NUM_FURTHER_LEVELS else []

    start = partial(proposer.start, prompt, start_hidden_states, Sampler(SamplingParams(), target.device))
    propose = partial(proposer.propose, token_ids, draft_hidden_states, shape, record_level)

    prefill_seconds = []
    first_level_seconds = []
    further_level_seconds: list[float] = []
    for _ in range(_MAX_TRIALS):
        level_end_times.clear()
        prefill_seconds.append(_time_once(target, start))
        draft_seconds = _time_once(target, propose)
        level_seconds = np.diff(level_end_times).tolist()
        first_level_seconds.append(draft_seconds - sum(level_seconds))
        further_level_seconds += level_seconds
    proposer.finish()

    return DraftCost(
        first_level_seconds=min(first_level_seconds),
        next_level_seconds=min(further_level_seconds, default=0.0),
        catch_up_seconds=min(prefill_seconds) / len(token_ids),
    )


def _forward(target: ModelRunner, kv_cache: KVCache, context_length: int, num_tokens: int) -> None:
    """Runs a greedy forward pass over `num_tokens` tokens, with `context_length` tokens in the KV cache."""
    # Only the cache's length is set, since attention takes the same time whatever the cache holds.
    for layer in kv_cache.filled_layers():
        layer.extend(context_length - layer.length)
    tokens = target.tensor(_dummy_tokens(target, num_tokens))
    target.forward_step(tokens, kv_cache).logits.argmax(-1)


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


def _time_interleaved(target: ModelRunner, functions: Sequence[Callable[[], object]]) -> list[float]:
    """Returns each function's fastest time. They take turns, so that a busy moment cannot spoil all trials of one."""
    trials_by_function: list[list[float]] = [[] for _ in functions]  # each sorted, fastest first
    for _ in range(_MAX_TRIALS):
        for function, trials in zip(functions, trials_by_function, strict=True):
            is_stable = len(trials) >= _MIN_TRIALS and trials[1] < _STABLE_RATIO * trials[0]
            if not is_stable:
                bisect.insort(trials, _time_once(target, function))

    num_disturbed = sum(np.median(trials) > _DISTURBED_RATIO * trials[0] for trials in trials_by_function)
    if num_disturbed > len(functions) / 2:
        log.warning(
            "The machine was busy, so these timings may mislead the adaptive draft policy. Delete their file to have "
            "them taken again."
        )
    return [trials[0] for trials in trials_by_function]

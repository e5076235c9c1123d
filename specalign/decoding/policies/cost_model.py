"""What verifying and drafting take on this machine: measured once, and kept in a file for each model."""

import bisect
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from specalign.decoding.draft import Proposer
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import LARGEST_TREE, LONGEST_CHAIN
from specalign.target.pool import prefill
from specalign.target.runner import NO_POSITIONS, ModelRunner
from specalign.target.static_cache import make_cache
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import cache_folder, digest, read_versioned, write_json
from specalign.utils.machine import describe_hardware, describe_software

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_VARIABLE = "SPECALIGN_COSTS"

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13, 16, 24, 32, 64, 128, 256)
_ENOUGH = 5  # times a pass over one token: from there on, time is taken to grow in a straight line
_PROMPT, _LONG_CONTEXT, _WIDE, _STEPS = 32, 1024, 8, 3
_LEAST_TRIES, _MOST_TRIES = 4, 12
_AGREEMENT, _BUSY = 1.05, 1.3  # a work's second best try, and its median one, over its best


@dataclass(frozen=True)
class PassCost:
    sizes: list[int]  # tokens in a pass of the target
    seconds: list[float]  # for each, with next to no context
    per_context: float = 0.0  # for each cached token
    per_pair: float = 0.0  # for each cached token and each token that attends to it

    def curve(self, contexts: Sequence[int], length: int) -> list[float]:
        """A pass over rows with these contexts, by the number of drafted tokens in it."""
        sizes = len(contexts) + np.arange(length)
        slope = (self.seconds[-1] - self.seconds[0]) / max(1, self.sizes[-1] - self.sizes[0])
        short = np.interp(sizes, self.sizes, self.seconds) + slope * np.maximum(sizes - self.sizes[-1], 0)
        return (short + sum(contexts) * (self.per_context + self.per_pair * sizes / len(contexts))).tolist()


@dataclass(frozen=True)
class DraftCost:
    first: float  # seconds for a draft's first level
    step: float  # for each further one
    token: float  # to read a token that it did not draft


@dataclass(frozen=True)
class CostModel:
    target: PassCost
    drafters: Sequence[DraftCost] = ()


Cost = TypeVar("Cost", PassCost, DraftCost)


def load_costs(target: ModelRunner, proposers: Sequence[Proposer]) -> CostModel:
    kernels = target.placement.linear.name, target.layer_path.name, str(target.placement.dtype)
    key = [describe_hardware(target.device), describe_software(), kernels, target.source.fingerprint]
    passes = _kept(PassCost, key, partial(measure_passes, target), f"a pass of {target.source.name}")
    drafters = []
    for proposer in proposers:
        own = [key, type(proposer).__name__, repr(proposer.cost_key)]
        drafters.append(_kept(DraftCost, own, partial(measure_drafts, target, proposer), "a draft"))
    return CostModel(passes, drafters)


def _kept(kind: type[Cost], key: Any, measure: Callable[[], Cost], what: str) -> Cost:
    file = Path(os.environ.get(FOLDER_VARIABLE) or cache_folder() / "costs") / f"{digest(key)}.json"
    if file.exists():
        try:
            return kind(**read_versioned(file, FORMAT_VERSION)["cost"])
        except (UserError, KeyError, TypeError) as error:
            log.warning("%s is no use as a cost model, so it is replaced: %s", file, first_line(error))
    log.info("Timing %s for the scheduler. Delete %s to have it timed again.", what, file)
    cost = measure()
    try:
        write_json(file, {"format_version": FORMAT_VERSION, "of": what, "cost": asdict(cost)})
    except OSError as error:
        log.warning(
            "The costs cannot be kept, so each start times them: %s. Set %s.", first_line(error), FOLDER_VARIABLE
        )
    return cost


def _seconds(target: ModelRunner, work: Callable[[], object]) -> float:
    target.wait()
    started = time.perf_counter()
    work()
    target.wait()
    return time.perf_counter() - started


def _fastest(target: ModelRunner, works: Sequence[Callable[[], object]]) -> list[float]:
    """Other programs only ever add time. So the works take turns, each until its two best tries agree."""
    tries = [list[float]() for _ in works]

    def is_settled(own: list[float]) -> bool:
        return len(own) >= _LEAST_TRIES and own[1] < _AGREEMENT * own[0]

    for work, own in [*zip(works, tries, strict=True)] * _MOST_TRIES:
        if not is_settled(own):
            bisect.insort(own, _seconds(target, work))
    if sum(np.median(own) > _BUSY * own[0] for own in tries) > len(works) / 2:
        log.warning("The machine was busy, so these timings may mislead the scheduler. Have them taken again.")
    return [own[0] for own in tries]


def _text(target: ModelRunner, length: int) -> list[int]:
    # Varied, since a mixture of experts reads more weights for tokens that differ.
    return [(7919 * index + 1) % target.vocab_size for index in range(length)]


@torch.inference_mode()
def measure_passes(target: ModelRunner) -> PassCost:
    cache, half = make_cache(target.capture), target.context_length // 2
    prefill(target, _text(target, 1), cache, (), NO_POSITIONS)

    def read(context: int, size: int) -> None:
        # Whatever the slots hold, attention takes as long over them.
        for layer in cache.filled_layers():
            layer.extend(context - layer.length)
        target.forward_step(target.tensor(_text(target, size)), cache).logits.argmax(-1)

    sizes, tries = list[int](), list[float]()
    for size in _SIZES:
        if size <= half and (size <= _WIDE or tries[-1] < _ENOUGH * min(tries)):
            sizes.append(size)
            # A graph is captured in the first try.
            tries.append(min(_seconds(target, partial(read, 1, size)) for _ in range(2 if target.capture else 1)))
    context, wide = min(_LONG_CONTEXT, half), min(_WIDE, half)
    works = [partial(read, 1, size) for size in sizes] + [partial(read, context, size) for size in (1, wide)]
    *seconds, long_single, long_wide = _fastest(target, works)
    seconds = np.minimum.accumulate(np.minimum(seconds, tries)[::-1])[::-1].tolist()
    single, several = (long_single - seconds[0]) / context, (long_wide - seconds[wide - 1]) / context
    per_pair = max(0.0, several - single) / max(1, wide - 1)
    return PassCost(sizes, seconds, max(0.0, single - per_pair), per_pair)


@torch.inference_mode()
def measure_drafts(target: ModelRunner, proposer: Proposer) -> DraftCost:
    text = _text(target, max(2, min(_PROMPT, target.context_length - _STEPS - 2)))
    states = prefill(target, text[:-1], target.request_cache, proposer.aux_layer_ids, NO_POSITIONS).hidden_states
    shape = (LARGEST_TREE if proposer.drafts_trees else LONGEST_CHAIN).at_most(proposer.max_depth)
    before, newest = (
        {layer_id: each[0, part] for layer_id, each in states.items()} for part in (slice(-1), slice(-1, None))
    )

    start = partial(proposer.start, text[:-1], before, Sampler(SamplingParams(), target.device))
    marks, prompts, firsts, steps = list[float](), list[float](), list[float](), list[float]()

    # Levels are timed one by one, since a short time is more often undisturbed.
    def expansion_policy(_: object) -> list[int]:
        marks.append(time.perf_counter())
        return [0] if len(marks) <= _STEPS else []

    for _ in range(_MOST_TRIES):
        marks.clear()
        prompts.append(_seconds(target, start))
        whole = _seconds(target, partial(proposer.propose, text, newest, shape, expansion_policy))
        levels = np.diff(marks).tolist()
        firsts.append(whole - sum(levels))
        steps += levels
    proposer.finish()
    return DraftCost(min(firsts), min(steps, default=0.0), min(prompts) / len(text))

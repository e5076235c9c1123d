"""Runs short forward passes to find out what a loaded model supports, where its config does not say."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specalign.kernels.graphs import Graphs
from specalign.target.architecture import attention_kinds, takes_positions_from_cache_order
from specalign.target.base_runner import BaseRunner
from specalign.target.cache import SlotCache
from specalign.target.model_output import NO_POSITIONS
from specalign.target.numerics import logits_agree, probe_tokens
from specalign.target.slot_attention import PassThroughCache
from specalign.target.step import Slots, chain_step, tree_step
from specalign.utils.errors import UserError, first_line, require

# What a model's code raises when it is given a cache or a mask that it was not written for.
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError)

# The tree mask of a root with two branches: 0-1 and 0-2-3.
_TWO_BRANCHES = [
    [1, 0, 0, 0],
    [1, 1, 0, 0],
    [1, 0, 1, 0],
    [1, 0, 1, 1],
]
_SECOND_BRANCH = [0, 2, 3]

_TRIAL_CAPACITY = 8
# A trial is too short to reach a real sliding window, so it uses this one.
_TRIAL_WINDOW = 2
# Far enough from the truth to change the output of a model that scales its attention by the cache's length.
_WRONG_CACHE_LENGTH = 1 << 16


class UnsupportedLayersError(Exception):
    """Says why native or compiled layers cannot run a model. The message is a clause, for use inside a sentence."""


class StepTrial:
    """Compares batched steps over a slot cache with one plain pass that the model ran when the trial was made."""

    @torch.inference_mode()
    def __init__(self, model: BaseRunner) -> None:
        self._model = model
        self._tokens = probe_tokens(model.vocab_size, model.device)
        self._cache = SlotCache(model.device, num_slots=2, capacity=_TRIAL_CAPACITY)
        with _sliding_window(model, _TRIAL_WINDOW):
            self._expected = model(self._tokens[None]).logits[0]

    @torch.inference_mode()
    def passes(self, graphs: Graphs | None = None) -> bool:
        """Returns whether a tree's branch gets the logits of a chain, in two sequences of different lengths.

        With `graphs`, the step is captured and then replayed with other lengths, and a single token is tried too.
        """
        model = self._model
        run: Callable[..., Tensor] = (graphs or Graphs(None)).run
        slots = Slots(model.tensor([1, 0]))
        tree_mask = model.tensor([_TWO_BRANCHES] * 2).bool()

        with _sliding_window(model, _TRIAL_WINDOW):
            for lengths in ([3, 1], [0, 2]) if graphs else ([3, 1],):
                prompts = self._tokens[:3].expand(2, -1)
                model.forward_step(prompts, self._cache, chain_step(slots, model.tensor([0, 0]), 3), (), NO_POSITIONS)

                # Node 1, the first branch, is a wrong token.
                positions = model.tensor(lengths)[:, None] + model.tensor([0, 0, 1, 2])
                logits = run(self._tree_logits, self._tokens[positions], slots, model.tensor(lengths), tree_mask)
                if not self._agrees(logits[:, _SECOND_BRANCH], positions[:, _SECOND_BRANCH]):
                    return False

            if graphs is None:
                return True
            position = model.tensor([[1]])
            only_slot = Slots(model.tensor([0]))
            logits = run(self._tree_logits, self._tokens[position], only_slot, position[0], tree_mask[:1, :1, :1])
            return self._agrees(logits, position)

    def _tree_logits(self, tokens: Tensor, slots: Slots, lengths: Tensor, tree_mask: Tensor) -> Tensor:
        return self._model.forward_step(tokens, self._cache, tree_step(slots, lengths, tree_mask)).logits

    def _agrees(self, logits: Tensor, positions: Tensor) -> bool:
        return logits_agree(logits, self._expected[positions], self._model.placement.dtype)


@torch.inference_mode()
def require_rollback(model: BaseRunner) -> None:
    """Raises `UserError` unless rolling back the KV cache makes the model forget rejected tokens.

    This catches state outside the KV cache that the config did not reveal.
    """
    name = model.source.name
    refusal = f"{name} cannot roll back a rejected draft, so it is not an attention-only causal model"

    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    with_rejected = torch.cat([input_ids[:, :3], input_ids[:, :2]], dim=1)
    cache = SlotCache(model.device, num_slots=1, capacity=_TRIAL_CAPACITY)
    slots = Slots(model.tensor([0]))
    try:
        model.forward_step(with_rejected, cache, chain_step(slots, model.tensor([0]), 5))
        after_rollback = model.forward_step(input_ids[:, 3:], cache, chain_step(slots, model.tensor([3]), 3)).logits
        expected = model(input_ids).logits[:, 3:]
    except MODEL_ERRORS as error:
        # This is the model's first pass, so it also fails here if the config calls weights quantised that are not.
        require(not model.source.is_quantised, f"{name} does not run as its quantization_config says.")
        raise UserError(f"{refusal} that specalign can run: {first_line(error)}") from error

    require(expected.isfinite().any(), f"{name} gives NaN logits. Check its weights, or use float32.")
    require(logits_agree(after_rollback, expected, model.placement.dtype), f"{refusal}.")


@torch.no_grad()
def require_packing(model: BaseRunner) -> None:
    """Raises `UserError` if examples that are packed into one batch row attend to each other.

    transformers starts a new example wherever the position ids restart, but not in every architecture.
    """
    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    positions = model.tensor([0, 1, 2, 3, 0, 1])[None]

    second_packed = model(input_ids, positions=positions).logits[:, 4:]
    second_alone = model(input_ids[:, 4:]).logits
    require(
        logits_agree(second_packed, second_alone, model.placement.dtype),
        f"{model.source.name} lets packed examples attend to each other. Set train.packing=false.",
    )


@torch.inference_mode()
def cache_bytes_per_token(model: BaseRunner) -> int:
    """Returns the size of one token's keys and values, which a config does not give for every kind of attention."""
    cache = SlotCache(model.device, num_slots=1, capacity=1)
    zero = model.tensor([0])
    model.forward_step(zero[None], cache, chain_step(Slots(zero), zero, 1), (), NO_POSITIONS)
    return cache.num_bytes


def try_slot_attention(model: BaseRunner, trial: StepTrial) -> str | None:
    """Switches the model's steps to slot attention if that passes the trial. Otherwise returns why it does not."""
    if reason := _cache_order_reason(model):
        return reason
    if "chunked_attention" in attention_kinds(model.config):
        return "it has chunked attention"

    model.pass_through_cache = PassThroughCache(reported_length=_WRONG_CACHE_LENGTH)
    try:
        reason = None if trial.passes() else "slot attention disagrees with the model's own"
    except MODEL_ERRORS as error:
        reason = f"slot attention failed a trial: {first_line(error)}"

    model.pass_through_cache = None if reason else PassThroughCache()
    return reason


def tree_unsupported_reason(model: BaseRunner) -> str | None:
    """Returns why the model cannot verify a draft tree, or None if it can."""
    if reason := _cache_order_reason(model):
        return reason
    if not model.applies_window:
        return "its config sets sliding_window, which this architecture does not apply (remove the key)"
    if model.has_slot_attention:
        return None  # the trial of slot attention had a tree

    try:
        return None if StepTrial(model).passes() else "it does not follow a tree's attention mask"
    except MODEL_ERRORS as error:
        return f"it does not take a tree's attention mask ({first_line(error)})"


@torch.inference_mode()
def ignores_sliding_window(model: BaseRunner) -> bool:
    """Returns whether the config sets a sliding window that the model's code never reads.

    A converted model may carry such a key. Applying that window would change the model's output.
    """
    window = getattr(model.config, "sliding_window", None)
    if not window or getattr(model.config, "layer_types", None):
        return False

    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    usual_logits = model(input_ids).logits
    # A different, tiny window changes the logits of any model that reads it.
    with _sliding_window(model, 2 if window == 1 else 1):
        return torch.equal(model(input_ids).logits, usual_logits)


def _cache_order_reason(model: BaseRunner) -> str | None:
    if not model.takes_positions or takes_positions_from_cache_order(model.config):
        return "its attention takes positions from the order of the cache (ALiBi or local attention)"
    return None


@contextmanager
def _sliding_window(model: BaseRunner, window: int) -> Iterator[None]:
    """Replaces the config's sliding window inside the block, if it has one."""
    config = model.config
    own_window = getattr(config, "sliding_window", None)
    if not own_window:
        yield
        return

    config.sliding_window = window
    try:
        yield
    finally:
        config.sliding_window = own_window

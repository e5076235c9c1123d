"""Runs short forward passes to find out what a loaded model supports, where its config does not say."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specalign.kernels.graphs import Graphs
from specalign.target.architecture import attention_kinds, takes_positions_from_cache_order
from specalign.target.base_runner import BaseRunner
from specalign.target.cache import SlotCache
from specalign.target.layer_kinds import LayerState, layer_states
from specalign.target.model_output import NO_POSITIONS
from specalign.target.numerics import logits_agree, probe_tokens
from specalign.target.recurrent_states import RECURRENT
from specalign.target.sizes import CacheSizes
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
_TRIAL_PASS_TOKENS = 5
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
        self._cache = SlotCache(model.device, 2, _TRIAL_CAPACITY, _TRIAL_PASS_TOKENS)
        with _sliding_window(model, _TRIAL_WINDOW):
            self._expected = model(self._tokens[None]).logits[0]

    @torch.inference_mode()
    def passes(self, graphs: Graphs | None = None) -> bool:
        """Returns whether a draft gets the logits of the plain pass, in two sequences of different lengths.

        The draft is a branch of a tree, or a chain for a recurrent model. With `graphs`, the step is captured and then
        replayed with other lengths, and a single token is tried too.
        """
        model = self._model
        run: Callable[..., Tensor] = (graphs or Graphs(None)).run
        slots = Slots(model.tensor([1, 0]))

        if model.is_recurrent:
            tree_mask = None
            depths = checked_nodes = [0, 1, 2]
        else:
            tree_mask = model.tensor([_TWO_BRANCHES] * 2).bool()
            depths = [0, 0, 1, 2]  # node 1, the first branch, is a wrong token
            checked_nodes = _SECOND_BRANCH

        with _sliding_window(model, _TRIAL_WINDOW):
            for lengths in ([3, 1], [0, 2]) if graphs else ([3, 1],):
                self._cache.clear(slots.indices, start=0)
                prompts = self._tokens[:3].expand(2, -1)
                model.forward_step(prompts, self._cache, chain_step(slots, model.tensor([0, 0]), 3), (), NO_POSITIONS)

                positions = model.tensor(lengths)[:, None] + model.tensor(depths)
                logits = run(self._logits, self._tokens[positions], slots, model.tensor(lengths), tree_mask)
                if not self._agrees(logits[:, checked_nodes], positions[:, checked_nodes]):
                    return False

            if graphs is None:
                return True
            position = model.tensor([[1]])
            only_slot = Slots(model.tensor([0]))
            root_mask = None if tree_mask is None else tree_mask[:1, :1, :1]
            return self._agrees(run(self._logits, self._tokens[position], only_slot, position[0], root_mask), position)

    def _logits(self, tokens: Tensor, slots: Slots, lengths: Tensor, tree_mask: Tensor | None) -> Tensor:
        step = (
            chain_step(slots, lengths, tokens.shape[1]) if tree_mask is None else tree_step(slots, lengths, tree_mask)
        )
        return self._model.forward_step(tokens, self._cache, step).logits

    def _agrees(self, logits: Tensor, positions: Tensor) -> bool:
        return logits_agree(logits, self._expected[positions], self._model.placement.input_dtype)


@torch.inference_mode()
def require_rollback(model: BaseRunner) -> None:
    """Raises `UserError` unless rolling back the cache makes the model forget rejected tokens.

    This catches state outside the cache that the config did not reveal.
    """
    name = model.source.name
    refusal = f"{name} cannot roll back a rejected draft"

    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    with_rejected = torch.cat([input_ids[:, :3], input_ids[:, :2]], dim=1)
    cache = SlotCache(model.device, 1, _TRIAL_CAPACITY, _TRIAL_PASS_TOKENS)
    slots = Slots(model.tensor([0]))
    try:
        model.forward_step(with_rejected, cache, chain_step(slots, model.tensor([0]), 5))
        # A recurrent layer has one path for a single token, and another for several.
        single = model.forward_step(input_ids[:, 3:4], cache, chain_step(slots, model.tensor([3]), 1)).logits
        several = model.forward_step(input_ids[:, 4:], cache, chain_step(slots, model.tensor([4]), 2)).logits
        after_rollback = torch.cat([single, several], dim=1)
        expected = model(input_ids).logits[:, 3:]
    except MODEL_ERRORS as error:
        # This is the model's first pass, so it also fails here if the config calls weights quantised that are not.
        if model.source.is_quantised:
            raise UserError(f"{name} does not run as its quantization_config says: {first_line(error)}") from error
        raise UserError(f"{refusal}: {first_line(error)}") from error

    require(expected.isfinite().any(), f"{name} gives NaN logits. Check its weights, or use float32.")
    require(
        logits_agree(after_rollback, expected, model.placement.input_dtype),
        f"{refusal}: it is not causal, or it keeps state outside transformers' cache.",
    )


@torch.inference_mode()
def scan_ignores_state(model: BaseRunner) -> bool:
    """Returns whether the recurrent layers' parallel scan starts from zero, whatever state it is given.

    This looks for any change at all. In 16 bits, a lost state may change the logits less than rounding could.
    """
    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    slots = Slots(model.tensor([0]))
    cache = SlotCache(model.device, num_slots=1, capacity=_TRIAL_CAPACITY)
    model.forward_step(input_ids[:, :3], cache, chain_step(slots, model.tensor([0]), 3))

    # Three tokens are too many for this cache to keep each state, so they are scanned.
    second_chunk = chain_step(slots, model.tensor([3]), 3)
    usual_logits = model.forward_step(input_ids[:, 3:], cache, second_chunk).logits

    scanned_rings = [ring for name, ring in cache.recurrent.rings.items() if name.kind == RECURRENT]
    for ring in scanned_rings:
        ring.add_(1)
    changed_logits = model.forward_step(input_ids[:, 3:], cache, second_chunk).logits
    return bool(scanned_rings) and torch.equal(changed_logits, usual_logits)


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
        not model.is_recurrent and logits_agree(second_packed, second_alone, model.placement.dtype),
        f"{model.source.name} lets packed examples attend to each other. Set train.packing=false.",
    )


@torch.inference_mode()
def cache_sizes(model: BaseRunner) -> CacheSizes:
    """Measures what a sequence stores in plain decoding, which a config does not give for every kind of layer."""
    cache = SlotCache(model.device, num_slots=1, capacity=1)
    zero = model.tensor([0])
    model.forward_step(zero[None], cache, chain_step(Slots(zero), zero, 1), (), NO_POSITIONS)
    return CacheSizes(per_token=cache.num_bytes, recurrent=cache.recurrent.num_bytes)


def try_slot_attention(model: BaseRunner, trial: StepTrial) -> str | None:
    """Switches the model's steps to slot attention if that passes the trial. Otherwise returns why it does not."""
    if not any(LayerState.KEYS in state for state in layer_states(model.config)):
        return "it has no attention"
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
    if model.is_recurrent:
        return "its recurrent layers have one state for a sequence, which cannot follow a tree's branches"
    return padding_unsupported_reason(model)


def padding_unsupported_reason(model: BaseRunner) -> str | None:
    """Returns why the model cannot verify a batch of drafts, which are padded to one length, or None if it can."""
    if reason := _cache_order_reason(model):
        return reason
    if not model.applies_window:
        return "its config sets sliding_window, which this architecture does not apply (remove the key)"
    if model.has_slot_attention:
        return None  # it has passed the trial

    try:
        return None if StepTrial(model).passes() else "it does not follow the attention mask that it is given"
    except MODEL_ERRORS as error:
        return f"it does not take the attention mask that it is given ({first_line(error)})"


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
    # A hybrid's attention may need no positions at all, since its recurrent layers see the order.
    lacks_positions = not model.takes_positions and not model.is_recurrent
    if lacks_positions or takes_positions_from_cache_order(model.config):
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

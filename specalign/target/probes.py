"""Runs short forward passes to find out what a loaded model supports, where its config does not say."""

import torch

from specalign.target.architecture import takes_positions_from_cache_order
from specalign.target.base_runner import BaseRunner
from specalign.target.cache import KVCache
from specalign.target.numerics import logits_agree, probe_tokens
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


class UnsupportedLayersError(Exception):
    """Says why native or compiled layers cannot run a model. The message is a clause, for use inside a sentence."""


@torch.inference_mode()
def require_rollback(model: BaseRunner) -> None:
    """Raises `UserError` unless rolling back the KV cache makes the model forget rejected tokens.

    This catches state outside the KV cache that the config did not reveal.
    """
    name = model.source.name
    refusal = f"{name} cannot roll back a rejected draft, so it is not an attention-only causal model"

    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    accepted = input_ids[:, :3]
    rejected = input_ids[:, :2]
    cache = KVCache()
    try:
        model(torch.cat([accepted, rejected], dim=1), cache)
        cache.rollback(3)
        after_rollback = model(input_ids[:, 3:], cache).logits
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
def tree_unsupported_reason(model: BaseRunner) -> str | None:
    """Returns why the model cannot verify a draft tree, or None if a branch of a tree gives the logits of a chain."""
    if not model.takes_positions or takes_positions_from_cache_order(model.config):
        return "its attention takes positions from the order of the cache (ALiBi or local attention)"
    if _ignores_sliding_window(model):
        return "its config sets sliding_window, which this architecture does not apply (remove the key)"

    # The first token is the prompt, and the other four are the nodes of the tree.
    token_ids = probe_tokens(model.vocab_size, model.device)[:5]
    tree_mask = torch.tensor(_TWO_BRANCHES, device=model.device).bool()
    prompt_and_second_branch = [0, 1, 3, 4]
    cache = KVCache()
    try:
        model(token_ids[None, :1], cache)
        in_tree = model.forward_step(token_ids[1:], cache, tree_mask).logits[0, -1]
        in_chain = model(token_ids[None, prompt_and_second_branch]).logits[0, -1]
    except MODEL_ERRORS as error:
        return f"it does not take a tree's attention mask ({first_line(error)})"

    if not logits_agree(in_tree, in_chain, model.placement.dtype):
        return "it does not follow a tree's attention mask"
    return None


def _ignores_sliding_window(model: BaseRunner) -> bool:
    """Returns whether the config sets a sliding window that the model's code never reads.

    A converted model may carry such a key. Our tree masks would apply the window, and so change the model's output.
    """
    config = model.config
    window = getattr(config, "sliding_window", None)
    if not window or window >= model.context_length or getattr(config, "layer_types", None):
        return False

    input_ids = probe_tokens(model.vocab_size, model.device)[None]
    usual_logits = model(input_ids).logits
    try:
        # A different, tiny window changes the logits of any model that reads it.
        config.sliding_window = 2 if window == 1 else 1
        return torch.equal(model(input_ids).logits, usual_logits)
    finally:
        config.sliding_window = window

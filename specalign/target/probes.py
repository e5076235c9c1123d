"""Short passes that find out what a loaded model can do, where its config does not say."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specalign.target.architecture import places_by_cache_slot
from specalign.target.cache import KVCache
from specalign.target.numerics import logits_agree, probe_tokens
from specalign.utils.errors import UserError, first_line, require

if TYPE_CHECKING:
    from specalign.target.runner import ModelRunner

MODEL_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError)


def tokens(model: "ModelRunner") -> Tensor:
    return probe_tokens(model.vocab_size, model.device)


def agree(model: "ModelRunner", logits: Tensor, expected: Tensor) -> bool:
    return logits_agree(logits, expected, model.placement.dtype)


@torch.inference_mode()
def require_rollback(model: "ModelRunner") -> None:
    """Catches state outside the KV cache that the config did not reveal."""
    ids, cache, source = tokens(model)[None], KVCache(), model.source
    refusal = f"{source.name} cannot roll back a rejected draft, so it is not an attention-only causal model"
    try:
        model(torch.cat([ids[:, :3], ids[:, :2]], dim=1), cache)
        cache.keep(3)
        resumed, whole = model(ids[:, 3:], cache).logits, model(ids).logits[:, 3:]
    except MODEL_ERRORS as error:
        # Such as a config that calls weights quantised which are not.
        require(not source.is_quantised, f"{source.name} does not run as its quantization_config says.")
        raise UserError(f"{refusal} that specalign can run: {first_line(error)}") from error
    require(whole.isfinite().any(), f"{source.name} gives NaN logits. Check its weights, or use float32.")
    require(agree(model, resumed, whole), f"{refusal}.")


@torch.no_grad()
def require_packing(model: "ModelRunner") -> None:
    """transformers tells packed rows apart by their positions, but not in every architecture."""
    ids = tokens(model)[None]
    packed = model(ids, positions=model.tensor([0, 1, 2, 3, 0, 1])[None]).logits[:, 4:]
    require(
        agree(model, packed, model(ids[:, 4:]).logits),
        f"{model.source.name} lets packed rows attend to each other. Set train.packing=false.",
    )


@torch.inference_mode()
def tree_unsupported_reason(model: "ModelRunner") -> str | None:
    if not model.takes_positions or places_by_cache_slot(model.config):
        return "its attention takes positions from the order of the cache (ALiBi or local attention)"
    if _ignores_window(model):
        return "its config sets sliding_window, which this architecture does not apply (remove the key)"
    ids, cache = tokens(model)[:5], KVCache()
    # Two branches under the root: 0-1 and 0-2-3.
    tree_mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=model.device).bool()
    try:
        model(ids[None, :1], cache)
        branch = model.forward_step(ids[1:], cache, tree_mask).logits[0, -1]
        chain = model(ids[None, [0, 1, 3, 4]]).logits[0, -1]
    except MODEL_ERRORS as error:
        return f"it does not take a tree's attention mask ({first_line(error)})"
    return None if agree(model, branch, chain) else "it does not follow a tree's attention mask"


def _ignores_window(model: "ModelRunner") -> bool:
    """A converted model may carry a window that its code never reads, and that a tree's mask would apply."""
    config, ids = model.config, tokens(model)[None]
    window = getattr(config, "sliding_window", None)
    if not window or window >= model.context_length or getattr(config, "layer_types", None):
        return False
    usual = model(ids).logits
    try:
        config.sliding_window = 1 + (window == 1)
        return torch.equal(model(ids).logits, usual)
    finally:
        config.sliding_window = window

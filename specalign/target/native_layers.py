"""On a CPU, runs each decoder layer as one native call. transformers still makes the masks and the rotations."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from specalign.kernels.layer import FusedLayer
from specalign.kernels.linear import PanelLinear
from specalign.target import probes
from specalign.target.cache import CacheLayer, KVCache
from specalign.utils.errors import first_line

if TYPE_CHECKING:
    from specalign.target.runner import ModelRunner

# By name, since other families look the same and differ where no trial would see it, as at late positions.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@torch.inference_mode()
def fuse_layers(model: "ModelRunner") -> str | None:
    """Returns None, or why the layers stay as they are."""
    if model.placement.linear.name != "native":
        return "native layers need the native linear kernel"
    modules = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}
    if type(model.model.get_decoder()).__module__ not in modules or model.config.hidden_act != "silu":
        return f"native layers cover {', '.join(_FAMILIES)} with SiLU"
    if not all(isinstance(linear, PanelLinear) for layer in model.layers for linear in linears_of(layer)):
        return "native layers cannot run quantised or adapted linear layers"
    tokens = probes.tokens(model)[None]
    expected = model(tokens).logits
    for index, layer in enumerate(model.layers):
        layer.forward = functools.partial(_forward, _fused(layer), index)
    try:
        if probes.agree(model, model(tokens, KVCache()).logits, expected):
            return None
        fault = "disagree with the model's own"
    except probes.MODEL_ERRORS as error:
        fault = f"failed a trial: {first_line(error)}"
    for layer in model.layers:
        del layer.forward
    return f"native layers {fault}"


def linears_of(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    return [*(getattr(attention, f"{name}_proj") for name in "qkvo"), mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _fused(layer: Any) -> FusedLayer:
    attention, norms = layer.self_attn, [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    weights = [None if norm is None else norm.weight.detach().contiguous() for norm in norms]
    return FusedLayer(linears_of(layer), weights, attention.head_dim, layer.input_layernorm.variance_epsilon)


def _forward(
    fused: FusedLayer,
    index: int,
    hidden_states: Tensor,
    *,
    attention_mask: Tensor | None,
    position_embeddings: tuple[Tensor, Tensor],
    **others: Any,
) -> Tensor:
    cache = others["cache"] if "cache" in others else others["past_key_values"]
    entries = CacheLayer() if cache is None else cache.layer(index)
    return run_cached(fused, hidden_states, position_embeddings, attention_mask, entries)


def run_cached(
    fused: FusedLayer, states: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, entries: CacheLayer
) -> Tensor:
    batch_size, num_tokens, _ = states.shape
    if not entries.is_initialized:
        nothing = states.new_empty(batch_size, fused.num_key_heads, 0, fused.head_size)
        entries.lazy_initialization(nothing, nothing)
    end = entries.extend(num_tokens)
    return fused(states, *rotation, mask, entries.keys, entries.values, end)

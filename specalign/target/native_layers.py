"""Runs each decoder layer as one call to the native CPU kernel. transformers still builds the masks and RoPE tables."""

import functools
from typing import Any

import torch
from torch import Tensor

from specalign.kernels.layer import FusedLayer
from specalign.kernels.linear import PanelLinear
from specalign.target.base_runner import BaseRunner
from specalign.target.cache import CacheLayer, KVCache
from specalign.target.numerics import logits_agree, probe_tokens
from specalign.target.probes import MODEL_ERRORS, UnsupportedLayersError
from specalign.utils.errors import first_line

# Families are listed by name. Others have the same modules, but differ where a short trial would not notice, such as
# at late positions.
_SUPPORTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@torch.inference_mode()
def fuse_layers(runner: BaseRunner) -> None:
    """Replaces the `forward` of every decoder layer with the native kernel.

    Raises `UnsupportedLayersError`, and leaves the layers as they were, if the kernel does not cover the model or does
    not give its logits.
    """
    _require_supported(runner)

    input_ids = probe_tokens(runner.vocab_size, runner.device)[None]
    expected = runner(input_ids).logits

    for index, layer in enumerate(runner.layers):
        layer.forward = functools.partial(_forward, _build_fused_layer(layer), index)

    try:
        _require_same_logits(runner, input_ids, expected)
    except UnsupportedLayersError:
        for layer in runner.layers:
            del layer.forward  # uncovers the `forward` of the layer's class
        raise


def _require_supported(runner: BaseRunner) -> None:
    if runner.placement.linear.name != "native":
        raise UnsupportedLayersError("native layers need the native linear kernel")

    supported_modules = {f"transformers.models.{family}.modeling_{family}" for family in _SUPPORTED_FAMILIES}
    decoder_module = type(runner.model.get_decoder()).__module__
    if decoder_module not in supported_modules or runner.config.hidden_act != "silu":
        raise UnsupportedLayersError(f"native layers cover {', '.join(_SUPPORTED_FAMILIES)} with SiLU")

    if not all(isinstance(linear, PanelLinear) for layer in runner.layers for linear in linears_of(layer)):
        raise UnsupportedLayersError("native layers cannot run quantised or adapted linear layers")


def _require_same_logits(runner: BaseRunner, input_ids: Tensor, expected: Tensor) -> None:
    try:
        logits = runner(input_ids, KVCache()).logits
    except MODEL_ERRORS as error:
        raise UnsupportedLayersError(f"native layers failed a trial: {first_line(error)}") from error

    if not logits_agree(logits, expected, runner.placement.dtype):
        raise UnsupportedLayersError("native layers disagree with the model's own")


def linears_of(layer: Any) -> list[Any]:
    """Returns the linear layers of a Llama-style decoder layer, in the order that `FusedLayer` takes them."""
    attention = layer.self_attn
    mlp = layer.mlp
    return [
        attention.q_proj,
        attention.k_proj,
        attention.v_proj,
        attention.o_proj,
        mlp.gate_proj,
        mlp.up_proj,
        mlp.down_proj,
    ]


def _build_fused_layer(layer: Any) -> FusedLayer:
    """Returns the native kernel for a transformers decoder layer. The two share their weights."""
    attention = layer.self_attn
    norms = [
        layer.input_layernorm,
        layer.post_attention_layernorm,
        getattr(attention, "q_norm", None),
        getattr(attention, "k_norm", None),
    ]
    norm_weights = [None if norm is None else norm.weight.detach().contiguous() for norm in norms]
    return FusedLayer(
        linears=linears_of(layer),
        norms=norm_weights,
        head_size=attention.head_dim,
        epsilon=layer.input_layernorm.variance_epsilon,
    )


def _forward(
    fused: FusedLayer,
    index: int,
    hidden_states: Tensor,
    *,
    attention_mask: Tensor | None,
    position_embeddings: tuple[Tensor, Tensor],
    **kwargs: Any,
) -> Tensor:
    """Stands in for the `forward` of decoder layer `index`, once `fused` and `index` are bound."""
    # The argument's name depends on the transformers release.
    cache = kwargs["cache"] if "cache" in kwargs else kwargs["past_key_values"]
    # The kernel always writes keys and values, so a pass without a cache gets a temporary one.
    cache_layer = CacheLayer() if cache is None else cache.layer(index)
    return run_cached(fused, hidden_states, position_embeddings, attention_mask, cache_layer)


def run_cached(
    fused: FusedLayer, states: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None, entries: CacheLayer
) -> Tensor:
    """Runs the native layer on `states` [batch, tokens, width], and appends their keys and values to `entries`.

    `rotation` is RoPE's cosines and sines. See `FusedLayer` for their shapes and the mask's.
    """
    batch_size, num_tokens, _ = states.shape
    if not entries.is_initialized:
        empty = states.new_empty(batch_size, fused.num_key_heads, 0, fused.head_size)
        entries.lazy_initialization(keys=empty, values=empty)

    end = entries.extend(num_tokens)
    cos, sin = rotation
    return fused(states, cos, sin, mask, entries.keys, entries.values, end)

"""Puts the native CPU kernel in place of a model's decoder layers. transformers still builds the RoPE tables."""

import functools
from typing import Any

import torch
from torch import Tensor

from specalign.kernels.attention_inputs import StepLayout
from specalign.kernels.layer import FusedLayer, NativePass
from specalign.kernels.linear import PanelLinear
from specalign.target.base_runner import BaseRunner
from specalign.target.native_model import NativeModel
from specalign.target.probes import MODEL_ERRORS, StepTrial, UnsupportedLayersError
from specalign.utils.errors import first_line

# Families are listed by name. Others have the same modules, but differ where a short trial would not notice, such as
# at late positions.
_SUPPORTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def fuse_layers(runner: BaseRunner, trial: StepTrial) -> None:
    """Gives the runner a `NativeModel` for decoding, and makes every layer's `forward` native for whole sequences.

    Raises `UnsupportedLayersError`, and leaves the layers as they were, if the kernel does not cover the model or does
    not give its logits.
    """
    _require_supported(runner)

    fused_layers = [_build_fused_layer(layer) for layer in runner.layers]
    decoder = runner.model.get_decoder()
    runner.native_model = NativeModel(
        embedding=runner.head.embedding,
        rotary=decoder.rotary_emb,
        layers=fused_layers,
        final_norm=decoder.norm,
        lm_head=runner.head.lm_head,
    )

    try:
        _require_same_logits(trial)
    except UnsupportedLayersError:
        runner.native_model = None
        raise

    for layer, fused in zip(runner.layers, fused_layers, strict=True):
        layer.forward = functools.partial(_forward_without_cache, fused)


def _require_supported(runner: BaseRunner) -> None:
    if runner.placement.linear.name != "native":
        raise UnsupportedLayersError("native layers need the native linear kernel")

    supported_modules = {f"transformers.models.{family}.modeling_{family}" for family in _SUPPORTED_FAMILIES}
    decoder_module = type(runner.model.get_decoder()).__module__
    if decoder_module not in supported_modules or runner.config.hidden_act != "silu":
        raise UnsupportedLayersError(f"native layers cover {', '.join(_SUPPORTED_FAMILIES)} with SiLU")

    if not all(isinstance(linear, PanelLinear) for layer in runner.layers for linear in linears_of(layer)):
        raise UnsupportedLayersError("native layers cannot run quantised or adapted linear layers")


def _require_same_logits(trial: StepTrial) -> None:
    try:
        agrees = trial.passes()
    except MODEL_ERRORS as error:
        raise UnsupportedLayersError(f"native layers failed a trial: {first_line(error)}") from error

    if not agrees:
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


def _forward_without_cache(
    fused: FusedLayer,
    states: Tensor,
    *,
    attention_mask: Tensor | None,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> Tensor:
    """Stands in for a decoder layer's `forward`, on whole sequences [batch, tokens, width].

    transformers' mask holds any window or packing.
    """
    batch_size, num_tokens, _width = states.shape
    tree_mask = None
    if attention_mask is not None:
        visible = attention_mask if attention_mask.dtype is torch.bool else attention_mask == 0
        tree_mask = visible[:, 0].expand(batch_size, -1, -1)

    layout = StepLayout(
        slots=torch.arange(batch_size),
        lengths=torch.zeros(batch_size, dtype=torch.long),
        positions=torch.arange(num_tokens).expand(batch_size, -1),
        tree_mask=tree_mask,
    )
    cos, sin = (table.expand(batch_size, -1, -1) for table in position_embeddings)

    # The kernel always writes keys and values, so it gets a temporary cache.
    keys, values = states.new_empty((2, batch_size, fused.num_key_heads, num_tokens, fused.head_size))
    return fused(states, NativePass(layout, cos, sin, batch_size, num_tokens), keys, values, window=None)

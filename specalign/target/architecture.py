"""Reads from a model's config what decoding must know: layer sizes, attention kinds, RoPE and context length."""

from typing import Any

from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specalign.target.layer_kinds import LayerState, layer_states
from specalign.utils.errors import UserError

# The context length of a model whose config gives no limit.
_UNLIMITED_CONTEXT = 1 << 30

# For a model with no attention, whose drafters still need heads.
_DEFAULT_HEAD_SIZE = 64


def decoder_layers(model: Any, name: str) -> nn.ModuleList:
    """Returns the model's list of decoder layers. It is found by its length, since families name it differently."""
    num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise UserError(f"Cannot find the decoder layers of {name}, so its hidden states cannot be read.")


def layer_sizes(config: Any, width: int, layer_index: int = 0) -> dict[str, int]:
    """Returns the `LlamaConfig` sizes of a layer that resembles one of this model's, with a hidden size of `width`."""
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer_index]

    num_heads = getattr(config, "num_attention_heads", None) or max(1, width // _DEFAULT_HEAD_SIZE)
    num_key_value_heads = getattr(config, "num_key_value_heads", None) or num_heads
    head_dim = getattr(config, "head_dim", None) or width // num_heads

    intermediate_size = getattr(config, "intermediate_size", None)
    if not isinstance(intermediate_size, int):
        intermediate_size = 4 * width

    return {
        "hidden_size": width,
        "intermediate_size": intermediate_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_key_value_heads,
        "head_dim": head_dim + head_dim % 2,  # RoPE rotates pairs of channels
    }


def attention_kinds(config: Any) -> set[str]:
    """Returns the kinds of attention that the model's layers use, named as in transformers' `layer_types`."""
    if layer_types := getattr(config, "layer_types", None):
        return set(layer_types)
    if getattr(config, "sliding_window", None):
        return {"sliding_attention"}
    if getattr(config, "attention_chunk_size", None):
        return {"chunked_attention"}
    return {"full_attention"}


def layer_windows(config: Any, applies_window: bool) -> list[int | None]:
    """Returns the sliding window of each layer that has attention, or None for one that sees its whole sequence."""
    window = getattr(config, "sliding_window", None) if applies_window else None
    if layer_types := getattr(config, "layer_types", None):
        kinds = [
            kind for kind, state in zip(layer_types, layer_states(config), strict=True) if LayerState.KEYS in state
        ]
        return [window if "sliding" in kind else None for kind in kinds]
    return [window or None] * config.num_hidden_layers


def rope_parameters(config: Any) -> dict[str, Any]:
    """Returns the RoPE settings of the full-attention layers. They are empty for a model that does not use RoPE."""
    rope = getattr(config, "rope_parameters", None) or {}

    # A model that mixes kinds of attention may have one set of parameters for each kind.
    per_kind = [value for value in rope.values() if isinstance(value, dict)]
    if per_kind:
        return dict(rope.get("full_attention", per_kind[0]))
    return dict(rope)


def rotary_frequencies(rope: dict[str, Any], head_dim: int, max_positions: int) -> tuple[Tensor, float]:
    """Returns RoPE's inverse frequencies [head_dim / 2] and attention scaling, as transformers derives them."""
    one_head_config = LlamaConfig(
        hidden_size=head_dim,
        num_attention_heads=1,
        head_dim=head_dim,
        max_position_embeddings=max_positions,
        rope_parameters=dict(rope),
    )
    rotary = LlamaRotaryEmbedding(one_head_config)
    return rotary.inv_freq, rotary.attention_scaling


def context_length(config: Any) -> int:
    """Returns the most tokens that one sequence may have."""
    rope = rope_parameters(config)
    if rope.get("rope_type") == "longrope":
        # LongRoPE changes every frequency once a pass crosses this length, which would invalidate the KV cache.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings

    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit or _UNLIMITED_CONTEXT


def takes_positions_from_cache_order(config: Any) -> bool:
    """Returns whether attention measures distance in KV cache entries, as ALiBi and GPT-Neo's local attention do.

    Such a model cannot verify a draft tree, whose siblings have different entries but the same position.
    """
    uses_alibi = bool(getattr(config, "alibi", False))
    return uses_alibi or "local" in getattr(config, "attention_layers", ())

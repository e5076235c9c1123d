"""Reads from a model's config what decoding must know: layer sizes, attention kinds, RoPE and context length."""

from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specalign.utils.errors import UserError, require

# The values of `layer_types` whose only state is the KV cache.
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}

# Config keys that only models with recurrent state set.
_RECURRENT_KEYS = ("state_size", "mamba_d_state", "conv_kernel", "lru_width", "rescale_every", "chunkwise_kernel")

# The context length of a model whose config gives no limit.
_UNLIMITED_CONTEXT = 1 << 30


def require_attention_only(name: str, config: Any) -> None:
    """Raises `UserError` unless the config is that of a decoder-only model whose only state is its KV cache."""
    text_config = config.get_text_config(decoder=True)

    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    require(
        is_causal and not getattr(config, "is_encoder_decoder", False),
        f"{name} ({config.model_type}) is not a decoder-only causal language model, which specalign needs.",
    )

    layer_types = getattr(text_config, "layer_types", None) or ()
    other_layer_types = sorted(set(layer_types) - _ATTENTION_LAYER_TYPES)
    recurrent_keys = [key for key in _RECURRENT_KEYS if getattr(text_config, key, None) is not None]
    signs_of_state = other_layer_types or recurrent_keys
    require(
        not signs_of_state,
        f"{name} ({config.model_type}) keeps recurrent or compressed state ({', '.join(signs_of_state)}), "
        "which cannot be rolled back after a rejected draft. Use an attention-only model.",
    )


def decoder_layers(model: Any, name: str) -> nn.ModuleList:
    """Returns the model's list of decoder layers. It is found by its length, since families name it differently."""
    num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise UserError(f"Cannot find the decoder layers of {name}, so its hidden states cannot be read.")


def layer_sizes(config: Any, width: int) -> dict[str, int]:
    """Returns the `LlamaConfig` sizes of a layer that resembles this model's, with a hidden size of `width`."""
    num_heads = config.num_attention_heads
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
    """Returns each layer's sliding window, or None for a layer that attends to its whole sequence."""
    window = getattr(config, "sliding_window", None) if applies_window else None
    if layer_types := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in layer_types]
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

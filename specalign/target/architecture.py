"""What a model's config says about how it can be decoded."""

from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specalign.utils.errors import UserError, require

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_KEYS = ("state_size", "mamba_d_state", "conv_kernel", "lru_width", "rescale_every", "chunkwise_kernel")


def require_attention_only(name: str, config: Any) -> None:
    text = config.get_text_config(decoder=True)
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    require(
        is_causal and not getattr(config, "is_encoder_decoder", False),
        f"{name} ({config.model_type}) is not a decoder-only causal language model, which specalign needs.",
    )
    other_layers = sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    recurrent_keys = [key for key in _RECURRENT_KEYS if getattr(text, key, None) is not None]
    require(
        not other_layers and not recurrent_keys,
        f"{name} ({config.model_type}) keeps recurrent or compressed state "
        f"({', '.join(other_layers or recurrent_keys)}), which cannot be rolled back after a rejected draft. "
        "Use an attention-only model.",
    )


def decoder_layers(model: Any, name: str) -> nn.ModuleList:
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UserError(f"Cannot find the decoder layers of {name}, so its hidden states cannot be read.")


def layer_sizes(config: Any, width: int) -> dict[str, int]:
    """Those of a Llama layer that resembles this model's."""
    num_heads, inner = config.num_attention_heads, getattr(config, "intermediate_size", None)
    head_dim = getattr(config, "head_dim", None) or width // num_heads
    return {
        "hidden_size": width,
        "intermediate_size": inner if isinstance(inner, int) else 4 * width,
        "num_attention_heads": num_heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or num_heads,
        "head_dim": head_dim + head_dim % 2,
    }


def attention_kinds(config: Any) -> set[str]:
    if layer_types := getattr(config, "layer_types", None):
        return set(layer_types)
    if getattr(config, "sliding_window", None):
        return {"sliding_attention"}
    return {"chunked_attention" if getattr(config, "attention_chunk_size", None) else "full_attention"}


def rope_parameters(config: Any) -> dict[str, Any]:
    """The rotary settings of the full-attention layers; empty for a model with other positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer = [value for value in rope.values() if isinstance(value, dict)]
    return dict(rope.get("full_attention", per_layer[0]) if per_layer else rope)


def rotary_frequencies(rope: dict[str, Any], head_dim: int, max_positions: int) -> tuple[Tensor, float]:
    """The inverse frequencies [head size / 2] and the amplitude, as transformers derives them."""
    one_head = {"hidden_size": head_dim, "num_attention_heads": 1, "head_dim": head_dim}
    config = LlamaConfig(**one_head, max_position_embeddings=max_positions, rope_parameters=dict(rope))
    rotary = LlamaRotaryEmbedding(config)
    return rotary.inv_freq, rotary.attention_scaling


def context_length(config: Any) -> int:
    rope = rope_parameters(config)
    # LongRoPE changes every frequency once a pass crosses this length, which would invalidate the cache.
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 1 << 30


def places_by_cache_slot(config: Any) -> bool:
    """True where attention measures distance in cache slots, so the siblings in a tree cannot share a position."""
    return bool(getattr(config, "alibi", False)) or "local" in getattr(config, "attention_layers", ())

"""Says what each of a model's layers keeps between passes, from the cache class that transformers gives its kind."""

from enum import Flag, auto
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, cache_utils

from specalign.utils.errors import require

_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
_FEED_FORWARD_KINDS = ("mlp", "moe")

# Config keys that only models with recurrent state set.
_RECURRENT_KEYS = ("state_size", "mamba_d_state", "conv_kernel", "lru_width", "rescale_every", "chunkwise_kernel")


class LayerState(Flag):
    """Names what a layer keeps. A layer with attention and a recurrent mixer side by side keeps both."""

    NOTHING = 0
    KEYS = auto()  # keys and values, one for each token
    RECURRENT = auto()  # a state of fixed size, of linear attention, Mamba or a convolution
    OTHER = auto()  # anything else, such as compressed keys


def layer_states(config: Any) -> list[LayerState]:
    """Returns what each layer of a text decoder keeps."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [_state_of(kind) for kind in kinds]


def is_recurrent(config: Any) -> bool:
    """Returns whether any layer of a text decoder has recurrent state."""
    return any(LayerState.RECURRENT in state for state in layer_states(config))


def _state_of(kind: str) -> LayerState:
    if kind in _ATTENTION_KINDS:
        return LayerState.KEYS
    if kind in _FEED_FORWARD_KINDS:
        return LayerState.NOTHING

    cache_class = getattr(cache_utils, "DYNAMIC_LAYER_TYPE_MAPPING", {}).get(kind)
    if not hasattr(cache_class, "update_recurrent_state"):
        return LayerState.OTHER
    return LayerState.RECURRENT | (LayerState.KEYS if hasattr(cache_class, "update") else LayerState.NOTHING)


def is_causal_lm(config: Any) -> bool:
    """Returns whether `AutoModelForCausalLM` loads the model. Some vision-language models have no such class."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def require_text_generator(name: str, config: Any) -> None:
    """Raises `UserError` unless the config is that of a decoder-only language model, alone or in a vision wrapper."""
    generates_text = is_causal_lm(config) or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    require(
        generates_text and not getattr(config, "is_encoder_decoder", False),
        f"{name} ({config.model_type}) is not a decoder-only causal language model, which specalign needs.",
    )


def require_rewindable(name: str, config: Any, remedy: str = "") -> None:
    """Raises `UserError` unless the config is that of a text generator that specalign's decoder can roll back."""
    require_text_generator(name, config)
    reason = _rewind_unsupported_reason(config.get_text_config(decoder=True))
    require(reason is None, f"{name} ({config.model_type}) {reason}. {remedy}".strip())


def _rewind_unsupported_reason(config: Any) -> str | None:
    kinds = sorted(set(getattr(config, "layer_types", None) or ()))
    if others := [kind for kind in kinds if _state_of(kind) is LayerState.OTHER]:
        return f"has {' and '.join(others)} layers, whose state cannot be rolled back after a rejected draft"

    if is_recurrent(config):
        if hasattr(cache_utils.Cache, "get_recurrent_states_to_keep"):
            return None
        return "has recurrent layers, which this release of transformers cannot roll back. Upgrade transformers"

    if keys := [key for key in _RECURRENT_KEYS if getattr(config, key, None) is not None]:
        return (
            f"keeps recurrent state ({', '.join(keys)}) outside transformers' cache, where it cannot be rolled back "
            "after a rejected draft"
        )
    return None

"""Builds and reads the part of config.json that describes a drafter's decoder layers to serving engines.

`section` is always the method's name in the config, for error messages.
"""

import logging
import math
from typing import Any

from torch import Tensor

from specalign.drafters.build_context import BuildContext
from specalign.drafters.formats.portable import serving_dtype
from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.target import architecture
from specalign.target.architecture import layer_sizes, rope_parameters
from specalign.target.head import TargetHead
from specalign.utils.errors import require

log = logging.getLogger(__name__)

OWN_EMBEDDING_KEY = "has_own_embedding"  # the config key of a drafter that does not use the target's embedding

DEFAULT_ROPE_THETA = 10000.0
DEFAULT_RMS_NORM_EPS = 1e-6

_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # their frequencies do not depend on the sequence's length
# Engines disagree about partial and multi-axis rotation in a drafter, so it takes only these keys of the target's RoPE.
_SHARED_ROPE_KEYS = (
    "rope_type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
)
_MAX_HEAD_SIZE = 256  # of FlashAttention
_MIN_DEEP_TARGET_LAYERS = 7  # a target with fewer layers gets aux layer ids that are spread evenly


def sliding_window_of(config: dict[str, Any]) -> int | None:
    """Returns the size of the sliding window, or None if no layer uses one."""
    layer_types = config.get("layer_types") or ()
    if "sliding_attention" not in layer_types:
        return None
    return config.get("sliding_window")


def resolve_aux_layer_ids(section: str, layers: list[int] | None, depth: int) -> tuple[int, ...]:
    """Returns the aux layer ids for a target of `depth` layers: the user's `layers` once checked, or the defaults.

    The defaults are later layers than published drafters read. The nearer a hidden state is to the target's final
    one, the less the drafter has to learn.
    """
    if layers is not None:
        require(
            are_valid_aux_layer_ids(layers, depth),
            f"{section}.layers must be distinct, ascending and from 1 to {depth - 1}, not {layers}.",
        )
        return tuple(layers)

    if depth < _MIN_DEEP_TARGET_LAYERS:
        return tuple(sorted({1, depth // 2, depth - 1}))

    three_quarters = (3 * depth - 1) // 4
    return (2, three_quarters, depth - 1)


def are_valid_aux_layer_ids(layers: list[int], depth: int) -> bool:
    """Returns whether there is at least one id, and the ids are distinct, ascending and from 1 to `depth` - 1."""
    in_range = set(layers) & set(range(1, depth))
    return len(layers) > 0 and layers == sorted(in_range)


def choose_rope(kind: str, target_config: Any) -> dict[str, Any]:
    """Returns the drafter's RoPE: the target's, without its scaling if `kind` is "plain" or it cannot be shared."""
    rope = _target_rope(target_config)
    if kind == "plain" or not _can_share(rope):
        return {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    return {key: value for key, value in rope.items() if key in _SHARED_ROPE_KEYS}


def _target_rope(target_config: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": DEFAULT_ROPE_THETA} | rope_parameters(target_config)


def _can_share(rope: dict[str, Any]) -> bool:
    # Engines apply YaRN's `mscale` in the attention of the models that have it, and not in a drafter's.
    return rope["rope_type"] in _STATIC_ROPE_TYPES and not rope.get("mscale_all_dim")


def layer_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of `HiddenStateDrafterSettings` that reproduce the layers of a stored drafter's config."""
    is_unscaled = config["rope_parameters"]["rope_type"] == "default"
    return {
        "rope": "plain" if is_unscaled else "target",
        "mlp_width": config["intermediate_size"],
        "grouped_attention": config["num_key_value_heads"] < config["num_attention_heads"],
    }


def chosen_sizes(settings: HiddenStateDrafterSettings, target_config: Any, width: int) -> dict[str, int]:
    """Returns the sizes of the drafter's layers: the target's, with the MLP width and key heads of the settings."""
    sizes = layer_sizes(target_config, width) | {"intermediate_size": settings.mlp_width or width}

    # transformers refuses a Llama config whose heads do not divide its width, even with a head size of its own.
    num_heads = max(count for count in range(1, sizes["num_attention_heads"] + 1) if width % count == 0)
    num_key_heads = math.gcd(num_heads, sizes["num_key_value_heads"]) if settings.grouped_attention else num_heads
    return sizes | {
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_key_heads,
        "head_dim": min(sizes["head_dim"], _MAX_HEAD_SIZE),
    }


def layer_config_like_target(
    section: str, settings: HiddenStateDrafterSettings, context: BuildContext
) -> dict[str, Any]:
    """Returns the layer config of a new drafter, whose layers resemble the target's."""
    target = context.target
    eps = getattr(target.config, "rms_norm_eps", None) or DEFAULT_RMS_NORM_EPS
    rope = choose_rope(settings.rope, target.config)
    sizes = chosen_sizes(settings, target.config, target.hidden_size)

    if resumed := context.resumed_config:
        # An earlier release may have chosen differently.
        return layer_config({key: resumed[key] for key in sizes}, eps, resumed["rope_parameters"], target)

    _log_differences(section, settings, sizes, target)
    return layer_config(sizes, eps, rope, target)


def _log_differences(
    section: str, settings: HiddenStateDrafterSettings, sizes: dict[str, int], target: TargetHead
) -> None:
    """Says where the drafter's attention is unlike the target's, although the settings ask for the same."""
    target_rope = _target_rope(target.config)
    if settings.rope == "target" and not _can_share(target_rope):
        log.info("%s has plain RoPE: engines cannot give it the target's %s RoPE.", section, target_rope["rope_type"])
    elif target_rope.get("partial_rotary_factor", 1) != 1 or "mrope_section" in target_rope:
        log.info("%s rotates whole heads by text position, where the target's RoPE is partial or multi-axis.", section)

    heads, target_heads = (
        (layer["num_attention_heads"], layer["head_dim"])
        for layer in (sizes, layer_sizes(target.config, target.hidden_size))
    )
    if heads != target_heads:
        log.info(
            "%s has %d heads of size %d, since engines cannot load a drafter with the target's %d of size %d.",
            section,
            *heads,
            *target_heads,
        )


def layer_config(sizes: dict[str, int], eps: float, rope: dict[str, Any], target: TargetHead) -> dict[str, Any]:
    """Returns the config of a Llama model with one layer, to which each method adds its keys."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **sizes,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "rms_norm_eps": eps,
        "vocab_size": target.vocab_size,
        "tie_word_embeddings": False,
        "max_position_embeddings": target.context_length,
        # transformers 5 reads the first of these three keys, and transformers 4 the other two.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "num_target_layers": target.config.num_hidden_layers,
        "dtype": serving_dtype(target.source),
    }


def rotary_frequencies(config: dict[str, Any]) -> tuple[Tensor, float]:
    """Returns a drafter's RoPE frequencies [head size / 2], and the factor on its sines and cosines."""
    rope = config["rope_parameters"]
    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES and rope.get("partial_rotary_factor", 1) == 1,
        f"A drafter with this RoPE is not supported: {rope}.",
    )
    return architecture.rotary_frequencies(rope, config["head_dim"], config["max_position_embeddings"])

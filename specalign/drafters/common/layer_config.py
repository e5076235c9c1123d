"""Builds and reads the part of config.json that describes a drafter's decoder layers to serving engines.

`section` is always the method's name in the config, for error messages.
"""

from typing import Any

from torch import Tensor

from specalign.drafters.formats.portable import serving_dtype
from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.target import architecture
from specalign.target.architecture import layer_sizes, rope_parameters
from specalign.target.head import TargetHead
from specalign.utils.errors import require

OWN_EMBEDDING_KEY = "has_own_embedding"  # the config key of a drafter that does not use the target's embedding

DEFAULT_ROPE_THETA = 10000.0
DEFAULT_RMS_NORM_EPS = 1e-6

_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # their frequencies do not depend on the sequence's length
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


def choose_rope(section: str, kind: str, target_config: Any) -> dict[str, Any]:
    """Returns the drafter's RoPE parameters: the target's, without their scaling if `kind` is "plain"."""
    rope = {"rope_type": "default", "rope_theta": DEFAULT_ROPE_THETA} | rope_parameters(target_config)
    if kind == "plain":
        return {"rope_type": "default", "rope_theta": rope["rope_theta"]}

    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES,
        f"The drafter cannot share the target's {rope['rope_type']} RoPE. Set {section}.rope=plain to give it an "
        "unscaled one.",
    )
    # Engines disagree about partial rotation in a drafter, so it always rotates whole heads.
    return {key: value for key, value in rope.items() if key != "partial_rotary_factor"}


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
    if not settings.grouped_attention:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return sizes


def layer_config_like_target(section: str, settings: HiddenStateDrafterSettings, target: TargetHead) -> dict[str, Any]:
    """Returns the layer config of a new drafter, whose layers resemble the target's."""
    eps = getattr(target.config, "rms_norm_eps", None) or DEFAULT_RMS_NORM_EPS
    rope = choose_rope(section, settings.rope, target.config)
    sizes = chosen_sizes(settings, target.config, target.hidden_size)
    return layer_config(sizes, eps, rope, target)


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

"""The part of config.json that describes a drafter's decoder layers, as serving engines read it."""

from typing import Any

from torch import Tensor

from specalign.drafters.formats.portable import serving_dtype
from specalign.drafters.settings import HiddenStateDrafterSettings
from specalign.target import architecture
from specalign.target.architecture import layer_sizes, rope_parameters
from specalign.target.head import TargetHead
from specalign.utils.errors import require

OWN_EMBEDDING = "has_own_embedding"
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def window(config: dict[str, Any]) -> int | None:
    return config.get("sliding_window") if "sliding_attention" in (config.get("layer_types") or ()) else None


def inner_layer_ids(section: str, layers: list[int] | None, depth: int) -> tuple[int, ...]:
    """Later than the published ones: the nearer a state is to the target's last, the less there is to learn."""
    if layers is None:
        return (2, (3 * depth - 1) // 4, depth - 1) if depth >= 7 else tuple(sorted({1, depth // 2, depth - 1}))
    require(
        are_inner_layers(layers, depth),
        f"{section}.layers must be distinct, ascending and from 1 to {depth - 1}, not {layers}.",
    )
    return tuple(layers)


def are_inner_layers(layers: list[int], depth: int) -> bool:
    return bool(layers) and layers == sorted(set(layers) & set(range(1, depth)))


def choose_rope(section: str, kind: str, target_config: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 10000.0} | rope_parameters(target_config)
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
    """Those that give this drafter's layers."""
    return {
        "rope": "plain" if config["rope_parameters"]["rope_type"] == "default" else "target",
        "mlp_width": config["intermediate_size"],
        "grouped_attention": config["num_key_value_heads"] < config["num_attention_heads"],
    }


def chosen_sizes(settings: HiddenStateDrafterSettings, target_config: Any, width: int) -> dict[str, int]:
    sizes = layer_sizes(target_config, width) | {"intermediate_size": settings.mlp_width or width}
    return sizes if settings.grouped_attention else sizes | {"num_key_value_heads": sizes["num_attention_heads"]}


def like_target(section: str, settings: HiddenStateDrafterSettings, target: TargetHead) -> dict[str, Any]:
    eps, rope = getattr(target.config, "rms_norm_eps", None) or 1e-6, choose_rope(section, settings.rope, target.config)
    return layer_config(chosen_sizes(settings, target.config, target.hidden_size), eps, rope, target)


def layer_config(sizes: dict[str, int], eps: float, rope: dict[str, Any], target: TargetHead) -> dict[str, Any]:
    """That of a Llama model with one layer."""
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
        # transformers 5 reads the first key, and version 4 the other two.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "num_target_layers": target.config.num_hidden_layers,
        "dtype": serving_dtype(target.source),
    }


def rotary_frequencies(config: dict[str, Any]) -> tuple[Tensor, float]:
    rope = config["rope_parameters"]
    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES and rope.get("partial_rotary_factor", 1) == 1,
        f"A drafter with this RoPE is not supported: {rope}.",
    )
    return architecture.rotary_frequencies(rope, config["head_dim"], config["max_position_embeddings"])

"""The drafter's config.json, in the layout that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.drafters.eagle.settings import Settings
from specalign.drafters.portable import require_target_shape, serving_dtype
from specalign.errors import require
from specalign.target import architecture
from specalign.target.architecture import layer_sizes, rope_parameters
from specalign.target.model import FINAL, LanguageModel
from specalign.target.source import ModelSource

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
# Published drafters have these; specalign's own do only if they started from one.
NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
OWN_EMBEDDING = "has_own_embedding"
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def usual_taps(depth: int) -> tuple[int, ...]:
    return 2, depth // 2, depth - 3


def window(config: dict[str, Any]) -> int | None:
    return config.get("sliding_window") if "sliding_attention" in (config.get("layer_types") or ()) else None


def choose_taps(settings: Settings, target_config: Any) -> tuple[int, ...]:
    if settings.variant == "eagle1":
        return (FINAL,)
    depth = target_config.num_hidden_layers
    require(depth >= 2, "EAGLE-3 reads states between the target's layers, and it has one. Use eagle.variant=eagle1.")
    if settings.layers is None:
        # The usual three collide in a shallow target, which gets evenly spread ones instead.
        return usual_taps(depth) if depth >= 7 else tuple(sorted({1, depth // 2, depth - 1}))
    require(
        settings.layers and settings.layers == sorted(set(settings.layers) & set(range(1, depth))),
        f"eagle.layers must be distinct, ascending and from 1 to {depth - 1}, not {settings.layers}.",
    )
    return tuple(settings.layers)


def choose_rope(settings: Settings, target_config: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 10000.0} | rope_parameters(target_config)
    if settings.rope == "plain":
        return {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES,
        f"The drafter cannot share the target's {rope['rope_type']} RoPE. Set eagle.rope=plain to give it an "
        "unscaled one.",
    )
    # Engines disagree about partial rotation in a drafter, so it always rotates whole heads.
    return {key: value for key, value in rope.items() if key != "partial_rotary_factor"}


def make_config(settings: Settings, target: LanguageModel, draft_vocab_size: int) -> dict[str, Any]:
    sizes, eps = layer_sizes(target.config, target.hidden_size), getattr(target.config, "rms_norm_eps", None) or 1e-6
    config = layer_config(sizes, eps, choose_rope(settings, target.config), target)
    if settings.variant == "eagle1":
        return config
    return config | eagle3_keys(choose_taps(settings, target.config), draft_vocab_size, target)


def layer_config(sizes: dict[str, int], eps: float, rope: dict[str, Any], target: LanguageModel) -> dict[str, Any]:
    """All of EAGLE-1's config."""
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


def eagle3_keys(taps: Sequence[int], draft_vocab_size: int, target: LanguageModel) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": target.config.hidden_size,
        "num_aux_hidden_states": len(taps),
        # vLLM and llama.cpp count layer inputs; SGLang reads the nested key and counts layer outputs.
        TAPS_KEY: list(taps),
        "eagle_config": {TAPS_KEY: [tap - 1 for tap in taps], "use_aux_hidden_state": True},
        "norm_before_residual": False,
    }


def require_target(folder: Path, config: dict[str, Any], target: ModelSource, vocab_size: int, width: int) -> None:
    """`vocab_size` and `width` are those of the target's head."""
    actual = {"vocab_size": vocab_size, "num_target_layers": target.text_config.num_hidden_layers}
    if TAPS_KEY in config:
        actual["target_hidden_size"] = target.text_config.hidden_size
    if not (TAPS_KEY in config and config.get(OWN_EMBEDDING)):
        actual["hidden_size"] = width
    require_target_shape(folder, {key: config[key] for key in actual}, actual)


def rotary_frequencies(config: dict[str, Any]) -> tuple[Tensor, float]:
    rope = config["rope_parameters"]
    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES and rope.get("partial_rotary_factor", 1) == 1,
        f"A drafter with this RoPE is not supported: {rope}.",
    )
    return architecture.rotary_frequencies(rope, config["head_dim"], config["max_position_embeddings"])

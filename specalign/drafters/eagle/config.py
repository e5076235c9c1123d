"""The drafter's config.json, in the layout that serving engines read."""

from typing import Any

from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specalign.drafters.eagle.settings import Settings
from specalign.drafters.portable import serving_dtype
from specalign.errors import require
from specalign.target.architecture import layer_sizes, rope_parameters
from specalign.target.model import FINAL, LanguageModel

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def choose_taps(settings: Settings, target_config: Any) -> tuple[int, ...]:
    if settings.variant == "eagle1":
        return (FINAL,)
    depth = target_config.num_hidden_layers
    require(depth >= 2, "EAGLE-3 reads states between the target's layers, and it has one. Use eagle.variant=eagle1.")
    if settings.layers is None:
        # The usual three collide in a shallow target, which gets evenly spread ones instead.
        return (2, depth // 2, depth - 3) if depth >= 7 else tuple(sorted({1, depth // 2, depth - 1}))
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
    source, rope, taps = target.config, choose_rope(settings, target.config), choose_taps(settings, target.config)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **layer_sizes(source, target.hidden_size),
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(source, "rms_norm_eps", None) or 1e-6,
        "vocab_size": target.vocab_size,
        "tie_word_embeddings": False,
        "max_position_embeddings": target.context_length,
        # transformers 5 reads the first key, and version 4 the other two.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "num_target_layers": source.num_hidden_layers,
        "dtype": serving_dtype(target.source),
    }
    if settings.variant == "eagle1":
        return config
    return config | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": source.hidden_size,
        "num_aux_hidden_states": len(taps),
        # vLLM and llama.cpp count layer inputs; SGLang reads the nested key and counts layer outputs.
        TAPS_KEY: list(taps),
        "eagle_config": {TAPS_KEY: [tap - 1 for tap in taps], "use_aux_hidden_state": True},
        "norm_before_residual": False,
    }


def rotary_frequencies(config: dict[str, Any]) -> tuple[Tensor, float]:
    """The inverse frequencies [head size / 2] and the amplitude, as transformers derives them from this config."""
    rope = config["rope_parameters"]
    require(
        rope["rope_type"] in _STATIC_ROPE_TYPES and rope.get("partial_rotary_factor", 1) == 1,
        f"A drafter with this RoPE is not supported: {rope}.",
    )
    head_dim, positions = config["head_dim"], config["max_position_embeddings"]
    one_head = {"hidden_size": head_dim, "num_attention_heads": 1, "head_dim": head_dim}
    rotary = LlamaRotaryEmbedding(
        LlamaConfig(**one_head, max_position_embeddings=positions, rope_parameters=dict(rope))
    )
    return rotary.inv_freq, rotary.attention_scaling

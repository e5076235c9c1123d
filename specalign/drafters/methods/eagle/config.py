"""Makes and checks an EAGLE drafter's config.json, in the layout that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.layer_config import OWN_EMBEDDING_KEY, layer_config_like_target, resolve_aux_layer_ids
from specalign.drafters.common.weight_loading import require_target_shape
from specalign.drafters.methods.eagle.settings import Settings
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.source import ModelSource
from specalign.utils.errors import require

AUX_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"

# EAGLE 3.1's norms, which the settings of the same names turn on.
TRAINABLE_NORM_FLAGS = ("fc_norm", "norm_output")
# The other two are set only in an imported drafter.
NORM_FLAGS = ("norm_before_residual", "norm_before_fc", *TRAINABLE_NORM_FLAGS)


def is_eagle3(config: dict[str, Any]) -> bool:
    """Returns whether a config is EAGLE-3's. EAGLE-1's names no aux layers."""
    return AUX_LAYER_IDS_KEY in config


def choose_aux_layer_ids(settings: Settings, target_config: Any) -> tuple[int, ...]:
    """Returns the ids of the target's layers whose input hidden states the drafter reads."""
    if settings.variant == "eagle1":
        return (FINAL_LAYER_ID,)

    num_target_layers = target_config.num_hidden_layers
    require(
        num_target_layers >= 2,
        "EAGLE-3 reads hidden states between the target's layers, and this target has one layer. "
        "Use eagle.variant=eagle1.",
    )
    return resolve_aux_layer_ids("eagle", settings.layers, num_target_layers)


def enabled_norm_flags(settings: Settings) -> dict[str, bool]:
    """Returns the config keys of the EAGLE 3.1 norms that the settings turn on."""
    return {flag: True for flag in TRAINABLE_NORM_FLAGS if getattr(settings, flag)}


def make_config(settings: Settings, context: BuildContext, draft_vocab_size: int) -> dict[str, Any]:
    """Returns the config of a new drafter. EAGLE-1's is just that of a one-layer Llama."""
    target = context.target
    config = layer_config_like_target("eagle", settings, context)
    if settings.variant == "eagle1":
        return config

    aux_layer_ids = choose_aux_layer_ids(settings, target.config)
    return config | eagle3_keys(aux_layer_ids, draft_vocab_size, target) | enabled_norm_flags(settings)


def eagle3_keys(aux_layer_ids: Sequence[int], draft_vocab_size: int, target: TargetHead) -> dict[str, Any]:
    """Returns the keys that EAGLE-3 adds to the config of a one-layer Llama."""
    # vLLM and llama.cpp name a hidden state by the layer that it enters. SGLang reads the nested key, and names it by
    # the layer that it leaves.
    sglang_layer_ids = [layer_id - 1 for layer_id in aux_layer_ids]
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": target.config.hidden_size,
        "num_aux_hidden_states": len(aux_layer_ids),
        AUX_LAYER_IDS_KEY: list(aux_layer_ids),
        "eagle_config": {AUX_LAYER_IDS_KEY: sglang_layer_ids, "use_aux_hidden_state": True},
        "norm_before_residual": False,
    }


def require_matching_target(
    folder: Path, config: dict[str, Any], target: ModelSource, vocab_size: int, hidden_size: int
) -> None:
    """Raises unless the drafter was trained for a target of this shape. The two sizes are the target LM head's."""
    actual = {"vocab_size": vocab_size, "num_target_layers": target.text_config.num_hidden_layers}
    if is_eagle3(config):
        actual["target_hidden_size"] = target.text_config.hidden_size

    # An EAGLE-3 drafter with its own embedding shares no weights with the target, so its hidden size may differ.
    is_self_contained = is_eagle3(config) and bool(config.get(OWN_EMBEDDING_KEY))
    if not is_self_contained:
        actual["hidden_size"] = hidden_size

    trained = {key: config[key] for key in actual}
    require_target_shape(folder, trained, actual)

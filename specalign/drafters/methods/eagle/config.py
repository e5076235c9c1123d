"""The drafter's config.json, in the layout that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specalign.drafters.common.layer_config import OWN_EMBEDDING, inner_layer_ids, like_target
from specalign.drafters.formats.portable import require_target_shape
from specalign.drafters.methods.eagle.settings import Settings
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.source import ModelSource
from specalign.utils.errors import require

AUX_LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
# The last two are EAGLE 3.1's, and settings. The others come only with an imported drafter.
NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def choose_aux_layer_ids(settings: Settings, target_config: Any) -> tuple[int, ...]:
    if settings.variant == "eagle1":
        return (FINAL_LAYER_ID,)
    depth = target_config.num_hidden_layers
    require(depth >= 2, "EAGLE-3 reads states between the target's layers, and it has one. Use eagle.variant=eagle1.")
    return inner_layer_ids("eagle", settings.layers, depth)


def chosen_norms(settings: Settings) -> dict[str, bool]:
    return {key: True for key in ("fc_norm", "norm_output") if getattr(settings, key)}


def make_config(settings: Settings, target: TargetHead, draft_vocab_size: int) -> dict[str, Any]:
    config = like_target("eagle", settings, target)
    if settings.variant == "eagle1":
        return config
    return (
        config
        | eagle3_keys(choose_aux_layer_ids(settings, target.config), draft_vocab_size, target)
        | chosen_norms(settings)
    )


def eagle3_keys(aux_layer_ids: Sequence[int], draft_vocab_size: int, target: TargetHead) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": target.config.hidden_size,
        "num_aux_hidden_states": len(aux_layer_ids),
        # vLLM and llama.cpp count layer inputs; SGLang reads the nested key and counts layer outputs.
        AUX_LAYER_IDS_KEY: list(aux_layer_ids),
        "eagle_config": {AUX_LAYER_IDS_KEY: [layer_id - 1 for layer_id in aux_layer_ids], "use_aux_hidden_state": True},
        "norm_before_residual": False,
    }


def require_target(folder: Path, config: dict[str, Any], target: ModelSource, vocab_size: int, width: int) -> None:
    """`vocab_size` and `width` are those of the target's head."""
    actual = {"vocab_size": vocab_size, "num_target_layers": target.text_config.num_hidden_layers}
    if AUX_LAYER_IDS_KEY in config:
        actual["target_hidden_size"] = target.text_config.hidden_size
    if not (AUX_LAYER_IDS_KEY in config and config.get(OWN_EMBEDDING)):
        actual["hidden_size"] = width
    require_target_shape(folder, {key: config[key] for key in actual}, actual)

"""Makes and checks a block drafter's config.json, in the layout that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specalign.drafters.common.layer_config import resolve_aux_layer_ids
from specalign.drafters.common.weight_loading import require_target_shape
from specalign.drafters.methods.dspark.settings import DFLASH2_KEYS, Settings
from specalign.target.source import ModelSource
from specalign.utils.errors import require

CALIBRATION = "confidence_calibration"  # the key that holds the result of `confidence.calibrate`


def variant_of(config: dict[str, Any]) -> str:
    """Returns "dspark" for a drafter with a Markov head, "dflash2" for one with a selector, and otherwise "dflash"."""
    if config.get("markov_rank"):
        return "dspark"
    return "dflash2" if dflash2_sizes(config) else "dflash"


def dflash2_sizes(config: dict[str, Any]) -> dict[str, int]:
    """Returns the sizes of DFlash 2's convolutions and selector. For another variant there are none."""
    nested = config.get("dflash_config") or {}
    return {key: nested[key] for key in DFLASH2_KEYS if key in nested}


def as_dflash2(config: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Turns DFlash's config, or only its `block_keys`, into DFlash 2's."""
    return config | {"architectures": ["DFlash2DraftModel"], "dflash_config": config["dflash_config"] | sizes}


def choose_dflash2_sizes(settings: Settings, target_config: Any) -> dict[str, int]:
    require(
        target_config.hidden_size % settings.conv_group_size == 0,
        f"dspark.conv_group_size={settings.conv_group_size} must divide the target's hidden size, "
        f"{target_config.hidden_size}.",
    )
    sizes = {key: getattr(settings, key) for key in DFLASH2_KEYS}
    return sizes | {"selector_top_k": min(settings.selector_top_k, target_config.vocab_size)}


def choose_aux_layer_ids(settings: Settings, target_config: Any) -> tuple[int, ...]:
    """Returns the ids of the target's layers whose input hidden states the drafter reads."""
    num_target_layers = target_config.num_hidden_layers
    require(
        num_target_layers >= 2,
        "DSpark reads hidden states between the target's layers, and this target has one layer. Train medusa.",
    )
    return resolve_aux_layer_ids("dspark", settings.layers, num_target_layers)


def aux_layer_ids_of(config: dict[str, Any]) -> tuple[int, ...]:
    """Converts the config's layer ids, which count layer outputs, to aux layer ids, which count layer inputs."""
    return tuple(layer_id + 1 for layer_id in config["target_layer_ids"])


def num_speculative_tokens(config: dict[str, Any]) -> int:
    """Returns how many tokens one block drafts.

    In DSpark, the slot at position p predicts token p + 1. In DFlash it predicts token p, so the anchor's slot drafts
    nothing.
    """
    if config["sample_from_anchor"]:
        return config["block_size"]
    return config["block_size"] - 1


def block_keys(
    *,
    num_layers: int,
    aux_layer_ids: Sequence[int],
    block_size: int,
    mask_token_id: int,
    markov_rank: int,
    sample_from_anchor: bool,
) -> dict[str, Any]:
    """Returns the keys that turn a one-layer Llama's config into DSpark's, or DFlash's if `markov_rank` is 0."""
    input_keys = {
        "target_layer_ids": [layer_id - 1 for layer_id in aux_layer_ids],
        "mask_token_id": mask_token_id,
    }
    shared_keys = {
        "model_type": "qwen3",
        "num_hidden_layers": num_layers,
        "layer_types": ["full_attention"] * num_layers,
        "block_size": block_size,
        "sample_from_anchor": sample_from_anchor,
        **input_keys,
    }
    if not markov_rank:
        return shared_keys | {"architectures": ["DFlashDraftModel"], "dflash_config": input_keys}

    return shared_keys | {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


def block_keys_from_settings(settings: Settings, target_config: Any, mask_token_id: int) -> dict[str, Any]:
    """Returns the `block_keys` of a new drafter."""
    is_dspark = settings.variant == "dspark"
    keys = block_keys(
        num_layers=settings.num_layers,
        aux_layer_ids=choose_aux_layer_ids(settings, target_config),
        block_size=settings.block_size,
        mask_token_id=mask_token_id,
        markov_rank=settings.markov_rank if is_dspark else 0,
        sample_from_anchor=is_dspark,
    )
    if settings.variant == "dflash2":
        return as_dflash2(keys, choose_dflash2_sizes(settings, target_config))
    return keys


def require_matching_target(
    folder: Path, config: dict[str, Any], target: ModelSource, vocab_size: int, hidden_size: int
) -> None:
    """Raises unless the drafter was trained for a target of this shape. The two sizes are the target LM head's."""
    actual = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_target_layers": target.text_config.num_hidden_layers,
    }
    trained = {key: config[key] for key in actual}
    require_target_shape(folder, trained, actual)

    mask_token_id = config["mask_token_id"]
    require(
        isinstance(mask_token_id, int) and 0 <= mask_token_id < vocab_size,
        f"The mask token of {folder}, {mask_token_id}, is not the target's.",
    )

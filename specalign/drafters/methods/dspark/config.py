"""The drafter's config.json, in the layout that serving engines read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specalign.drafters.common.layer_config import inner_layer_ids
from specalign.drafters.formats.portable import require_target_shape
from specalign.drafters.methods.dspark.settings import Settings
from specalign.target.source import ModelSource
from specalign.utils.errors import require

CALIBRATION = "confidence_calibration"


def choose_aux_layer_ids(settings: Settings, target_config: Any) -> tuple[int, ...]:
    depth = target_config.num_hidden_layers
    require(depth >= 2, "DSpark reads states between the target's layers, and it has one. Train medusa.")
    return inner_layer_ids("dspark", settings.layers, depth)


def aux_layer_ids_of(config: dict[str, Any]) -> tuple[int, ...]:
    """The config counts layer outputs, and a tap is a layer's input."""
    return tuple(id_ + 1 for id_ in config["target_layer_ids"])


def num_drafts(config: dict[str, Any]) -> int:
    """A DSpark slot guesses the token after its own place. DFlash fills each place in, so the anchor's is idle."""
    return config["block_size"] - (not config["sample_from_anchor"])


def block_keys(
    num_layers: int,
    aux_layer_ids: Sequence[int],
    block_size: int,
    mask_token_id: int,
    markov_rank: int,
    from_anchor: bool,
) -> dict[str, Any]:
    """A drafter with no Markov head is DFlash."""
    reading = {"target_layer_ids": [layer_id - 1 for layer_id in aux_layer_ids], "mask_token_id": mask_token_id}
    keys = {
        "model_type": "qwen3",
        "num_hidden_layers": num_layers,
        "layer_types": ["full_attention"] * num_layers,
        "block_size": block_size,
        "sample_from_anchor": from_anchor,
        **reading,
    }
    if not markov_rank:
        return keys | {"architectures": ["DFlashDraftModel"], "dflash_config": reading}
    return keys | {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


def chosen_keys(settings: Settings, target_config: Any, mask_token_id: int) -> dict[str, Any]:
    is_dspark, aux_layer_ids = settings.variant == "dspark", choose_aux_layer_ids(settings, target_config)
    rank = settings.markov_rank if is_dspark else 0
    return block_keys(settings.num_layers, aux_layer_ids, settings.block_size, mask_token_id, rank, is_dspark)


def require_target(folder: Path, config: dict[str, Any], target: ModelSource, vocab_size: int, width: int) -> None:
    """`vocab_size` and `width` are those of the target's head."""
    actual = {"vocab_size": vocab_size, "hidden_size": width, "num_target_layers": target.text_config.num_hidden_layers}
    require_target_shape(folder, {key: config[key] for key in actual}, actual)
    mask = config["mask_token_id"]
    require(
        isinstance(mask, int) and 0 <= mask < vocab_size, f"The mask token of {folder}, {mask}, is not the target's."
    )

"""Converts the drafters that EAGLE's own code, DeepSpec, SpecForge and speculators save."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.common.layer_config import OWN_EMBEDDING_KEY, sliding_window_of
from specalign.drafters.common.vocabulary import head_rows
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published_layers import (
    LAYER_CONFIG_KEY,
    is_copy,
    normalise_vocabulary_map,
    read_layers,
    valid_aux_layer_ids,
)
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, NORM_FLAGS, eagle3_keys
from specalign.target.head import TargetHead
from specalign.utils.errors import require

# Some checkpoints name the norms before feature fusion after the paper's low, middle and high layers.
_TENSOR_RENAMES = {
    "aux_norm_low.weight": "fc_norm.0.weight",
    "aux_norm_mid.weight": "fc_norm.1.weight",
    "aux_norm_high.weight": "fc_norm.2.weight",
}


def convert_published(folder: Path, published: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
    """Converts a drafter with the config `published`. Returns one result for each way to read its aux layer ids."""
    layer_config = published.get(LAYER_CONFIG_KEY, published)
    num_layers = layer_config.get("num_hidden_layers")
    unsupported: dict[str, object] = {f"{num_layers} layers": num_layers != 1}
    config, tensors = read_layers(folder, layer_config, target, unsupported)
    tensors = {_TENSOR_RENAMES.get(name, name): tensor for name, tensor in tensors.items()}

    if "embed_tokens.weight" in tensors:
        if is_copy(tensors["embed_tokens.weight"], target.embedding_weight):
            del tensors["embed_tokens.weight"]
        else:
            config[OWN_EMBEDDING_KEY] = True

    # Only EAGLE-3's layer has a `hidden_norm`.
    if any("hidden_norm" in name for name in tensors):
        return _convert_eagle3(folder, published, config, tensors, target)
    return [_convert_eagle1(config, tensors)]


def _convert_eagle1(config: dict[str, Any], tensors: dict[str, Tensor]) -> PortableWeights:
    tensors.pop("lm_head.weight", None)  # every engine uses the target's

    bias = tensors.setdefault("fc.bias", torch.zeros(config["hidden_size"]))
    if bias.any():
        config["bias"] = True
    return config, tensors


def _convert_eagle3(
    folder: Path, published: dict[str, Any], config: dict[str, Any], tensors: dict[str, Tensor], target: TargetHead
) -> list[PortableWeights]:
    eagle_config = published.get("eagle_config") or {}
    require(
        eagle_config.get("use_aux_hidden_state", True),
        f"The EAGLE-3 drafter in {folder} reads only the target's final state, which specalign cannot run.",
    )

    tensors = {re.sub(r"^layers\.0\.", "midlayer.", name): tensor for name, tensor in tensors.items()}
    draft_vocab_size = published.get("draft_vocab_size") or config["vocab_size"]
    normalise_vocabulary_map(tensors, draft_vocab_size, config["vocab_size"])
    if draft_vocab_size == config["vocab_size"] and "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = head_rows(target, None).cpu()

    overrides: dict[str, Any] = _norm_flags(published, eagle_config)
    overrides["target_hidden_size"] = published.get("target_hidden_size") or config["hidden_size"]
    if "midlayer.self_attn.q_norm.weight" in tensors:
        overrides["model_type"] = "qwen3"
        overrides["architectures"] = ["Eagle3Qwen3ForCausalLM"]
    if sliding_window := sliding_window_of(published.get(LAYER_CONFIG_KEY, published)):
        overrides["layer_types"] = ["sliding_attention"]
        overrides["sliding_window"] = sliding_window
        overrides["use_sliding_window"] = True

    candidates = _candidate_aux_layer_ids(published, eagle_config, target.config.num_hidden_layers)
    return [
        (config | eagle3_keys(aux_layer_ids, draft_vocab_size, target) | overrides, tensors)
        for aux_layer_ids in valid_aux_layer_ids(folder, candidates, target)
    ]


def _norm_flags(published: dict[str, Any], eagle_config: dict[str, Any]) -> dict[str, bool]:
    """Reads which optional norms the drafter has. The nested `eagle_config` overrides the top level."""
    flags = {flag: bool(eagle_config.get(flag, published.get(flag))) for flag in NORM_FLAGS}
    if published.get("use_aux_norm"):
        flags["fc_norm"] = True

    # vLLM, which serves the speculators format, takes an absent flag as true.
    if "speculators_model_type" in published and "norm_before_residual" not in published:
        flags["norm_before_residual"] = True
    return flags


def _candidate_aux_layer_ids(
    published: dict[str, Any], eagle_config: dict[str, Any], num_target_layers: int
) -> list[list[int]]:
    """Returns each list of aux layer ids that the config may mean, the likeliest first.

    Our id i is the input of layer i. A config that counts layer outputs calls the same hidden state i - 1.
    """
    if input_ids := published.get(AUX_LAYER_IDS_KEY):
        return [input_ids]
    if output_ids := published.get("target_layer_ids"):
        return [[layer_id + 1 for layer_id in output_ids]]

    # Ids under `eagle_config` alone count outputs for SGLang and SpecForge, and inputs for some other trainers.
    if ambiguous_ids := eagle_config.get(AUX_LAYER_IDS_KEY):
        return [[layer_id + 1 for layer_id in ambiguous_ids], ambiguous_ids]

    # The paper's low, middle and high layers.
    return [[2, num_target_layers // 2, num_target_layers - 3]]

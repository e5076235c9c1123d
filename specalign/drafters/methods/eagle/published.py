"""Reads the drafters that EAGLE's own code, DeepSpec, SpecForge and speculators save."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.common.layer_config import OWN_EMBEDDING, window
from specalign.drafters.common.vocabulary import head_rows
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published import tensor_names
from specalign.drafters.formats.published_layers import (
    NESTED,
    is_copy,
    read_layers,
    tidy_vocabulary,
    valid_aux_layer_ids,
)
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, NORMS, eagle3_keys
from specalign.target.head import TargetHead
from specalign.utils.errors import require

_OLD_NAMES = {f"aux_norm_{old}.weight": f"fc_norm.{new}.weight" for new, old in enumerate(["low", "mid", "high"])}


def recognises(folder: Path, config: dict[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    if config.get("model_type") not in ("llama", "qwen2", "qwen3", "mistral"):
        return False
    if "draft_vocab_size" in config or "Eagle" in str(config.get("architectures")):
        return True
    # EAGLE-1's config is that of any one-layer model. Such a model would not be read from a pickle.
    return config.get("num_hidden_layers") == 1 and "fc.weight" in (tensor_names(folder) or ["fc.weight"])


def read(folder: Path, stored: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
    layer = stored.get(NESTED, stored)
    depth = layer.get("num_hidden_layers")
    config, tensors = read_layers(folder, layer, target, {f"{depth} layers": depth != 1})
    tensors = {_OLD_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
    if (own := tensors.get("embed_tokens.weight")) is not None:
        if is_copy(own, target.embedding_weight):
            del tensors["embed_tokens.weight"]
        else:
            config[OWN_EMBEDDING] = True
    if any("hidden_norm" in name for name in tensors):
        tensors = {re.sub(r"^layers\.0\.", "midlayer.", name): tensor for name, tensor in tensors.items()}
        configs = _eagle3_configs(folder, stored, config, tensors, target)
    else:
        tensors.pop("lm_head.weight", None)  # every engine uses the target's
        bias = tensors.setdefault("fc.bias", torch.zeros(config["hidden_size"]))
        configs = [config | ({"bias": True} if bias.any() else {})]
    return [(config, tensors) for config in configs]


def _eagle3_configs(
    folder: Path, stored: dict[str, Any], config: dict[str, Any], tensors: dict[str, Tensor], target: TargetHead
) -> list[dict[str, Any]]:
    layer, nested = stored.get(NESTED, stored), stored.get("eagle_config") or {}
    require(
        nested.get("use_aux_hidden_state", True),
        f"The EAGLE-3 drafter in {folder} reads only the target's final state, which specalign cannot run.",
    )
    draft_vocab_size = stored.get("draft_vocab_size") or config["vocab_size"]
    tidy_vocabulary(tensors, draft_vocab_size, config["vocab_size"])
    if draft_vocab_size == config["vocab_size"] and "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = head_rows(target, None).cpu()
    flags = {key: bool(nested.get(key, stored.get(key))) for key in NORMS}
    flags["fc_norm"] |= bool(stored.get("use_aux_norm"))
    # vLLM, which serves this format, takes an absent flag as true.
    flags["norm_before_residual"] |= "speculators_model_type" in stored and "norm_before_residual" not in stored
    extras: dict[str, Any] = {"target_hidden_size": stored.get("target_hidden_size") or config["hidden_size"]}
    if "midlayer.self_attn.q_norm.weight" in tensors:
        extras |= {"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"]}
    if size := window(layer):
        extras |= {"layer_types": ["sliding_attention"], "sliding_window": size, "use_sliding_window": True}
    readings = valid_aux_layer_ids(
        folder, _readings(stored, nested.get(AUX_LAYER_IDS_KEY), target.config.num_hidden_layers), target
    )
    return [
        config | eagle3_keys(aux_layer_ids, draft_vocab_size, target) | flags | extras for aux_layer_ids in readings
    ]


def _readings(stored: dict[str, Any], nested: list[int] | None, depth: int) -> list[list[int]]:
    """Ids under eagle_config alone count layer outputs for SGLang and SpecForge, and inputs for some others."""
    if aux_layer_ids := stored.get(AUX_LAYER_IDS_KEY) or [id_ + 1 for id_ in stored.get("target_layer_ids") or ()]:
        return [aux_layer_ids]
    if nested:
        return [[id_ + 1 for id_ in nested], nested]
    return [[2, depth // 2, depth - 3]]  # the paper's

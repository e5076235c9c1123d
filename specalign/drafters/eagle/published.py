"""Reads the drafters that EAGLE's own code, SpecForge and speculators save."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.eagle.config import (
    NORMS,
    OWN_EMBEDDING,
    TAPS_KEY,
    eagle3_keys,
    layer_config,
    usual_taps,
    window,
)
from specalign.drafters.eagle.proposer import from_weights
from specalign.drafters.portable import Weights
from specalign.drafters.published import read_tensors, tensor_names
from specalign.drafters.vocabulary import head_rows
from specalign.errors import require
from specalign.target.architecture import layer_sizes
from specalign.target.model import LanguageModel

load = from_weights

_OLD_NAMES = {"aux_norm_low": "fc_norm.0", "aux_norm_mid": "fc_norm.1", "aux_norm_high": "fc_norm.2"}


def recognises(folder: Path, config: dict[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    if config.get("model_type") not in ("llama", "qwen2", "qwen3", "mistral"):
        return False
    if "draft_vocab_size" in config or "Eagle" in str(config.get("architectures")):
        return True
    # EAGLE-1's config is that of any one-layer model. Such a model would not be read from a pickle.
    return config.get("num_hidden_layers") == 1 and "fc.weight" in (tensor_names(folder) or ["fc.weight"])


def read(folder: Path, stored: dict[str, Any], target: LanguageModel) -> list[Weights]:
    layer = stored.get("transformer_layer_config", stored)
    _require_supported(folder, layer)
    tensors = _renamed(read_tensors(folder))
    is_eagle3 = any("hidden_norm" in name for name in tensors)
    sizes = layer_sizes(SimpleNamespace(**layer), layer["hidden_size"])
    config = layer_config(sizes, layer.get("rms_norm_eps", 1e-6), _rope(layer), target)
    config["vocab_size"] = len(tensors["t2d"]) if "t2d" in tensors else layer["vocab_size"]
    if _keeps_embedding(tensors, target):
        config[OWN_EMBEDDING] = True
    if is_eagle3:
        tensors = {re.sub(r"^layers\.0\.", "midlayer.", name): tensor for name, tensor in tensors.items()}
        configs = _eagle3_configs(folder, stored | {"layer": layer}, config, tensors, target)
    else:
        tensors.pop("lm_head.weight", None)  # every engine uses the target's
        bias = tensors.setdefault("fc.bias", torch.zeros(config["hidden_size"]))
        configs = [config | ({"bias": True} if bias.any() else {})]
    return [(config, tensors) for config in configs]


def _require_supported(folder: Path, layer: dict[str, Any]) -> None:
    lacking = {
        f"{layer.get('num_hidden_layers')} layers": layer.get("num_hidden_layers") != 1,
        "biases in its layer": any(layer.get(key) for key in ("attention_bias", "qkv_bias", "mlp_bias")),
        f"the activation {layer.get('hidden_act')}": layer.get("hidden_act", "silu") != "silu",
    }
    found = [what for what, is_present in lacking.items() if is_present]
    require(not found, f"The EAGLE drafter in {folder} has {' and '.join(found)}, which specalign cannot run.")


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        first, dot, rest = name.removeprefix("model.").partition(".")
        # Copies of what the target or the config supplies.
        if not first.startswith("verifier_") and not name.endswith("rotary_emb.inv_freq"):
            renamed[_OLD_NAMES.get(first, first) + dot + rest] = tensor
    return renamed


def _rope(layer: dict[str, Any]) -> dict[str, Any]:
    """As transformers 5 reads it, and so the engines: the drafter inherits nothing from the target."""
    given = dict(layer.get("rope_scaling") or layer.get("rope_parameters") or {})
    theta = (layer.get("rope_parameters") or {}).get("rope_theta") or layer.get("rope_theta") or 10000.0
    partial = {key: layer[key] for key in ["partial_rotary_factor"] if layer.get(key)}
    return {"rope_type": given.pop("type", "default"), "rope_theta": theta} | partial | given


def _keeps_embedding(tensors: dict[str, Tensor], target: LanguageModel) -> bool:
    """Removes one that is only the target's, perhaps rounded to another dtype."""
    own, shared = tensors.get("embed_tokens.weight"), target.embedding_weight
    if own is not None and own.shape == shared.shape:
        pieces = zip(own.split(4096), shared.split(4096), strict=True)
        if all(torch.allclose(a.float(), b.float().cpu(), rtol=2**-7, atol=1e-6) for a, b in pieces):
            del tensors["embed_tokens.weight"]
    return "embed_tokens.weight" in tensors


def _eagle3_configs(
    folder: Path, stored: dict[str, Any], config: dict[str, Any], tensors: dict[str, Tensor], target: LanguageModel
) -> list[dict[str, Any]]:
    layer, nested = stored["layer"], stored.get("eagle_config") or {}
    require(
        nested.get("use_aux_hidden_state", True),
        f"The EAGLE-3 drafter in {folder} reads only the target's final state, which specalign cannot run.",
    )
    draft_vocab_size = stored.get("draft_vocab_size") or config["vocab_size"]
    if draft_vocab_size == config["vocab_size"]:
        for name in ("d2t", "t2d"):
            tensors.pop(name, None)
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = head_rows(target, None).cpu()
    elif "t2d" not in tensors and "d2t" in tensors and tensors["d2t"].any():
        # Engines discard the mask, so a drafter may lack it.
        token_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), token_ids)
    flags = {key: bool(nested.get(key, stored.get(key))) for key in NORMS}
    flags["fc_norm"] |= bool(stored.get("use_aux_norm"))
    # vLLM, which serves this format, takes an absent flag as true.
    flags["norm_before_residual"] |= "speculators_model_type" in stored and "norm_before_residual" not in stored
    extras: dict[str, Any] = {"target_hidden_size": stored.get("target_hidden_size") or config["hidden_size"]}
    if "midlayer.self_attn.q_norm.weight" in tensors:
        extras |= {"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"]}
    if size := window(layer):
        extras |= {"layer_types": ["sliding_attention"], "sliding_window": size, "use_sliding_window": True}
    readings = _taps(folder, stored.get(TAPS_KEY), nested.get(TAPS_KEY), target.config.num_hidden_layers)
    return [config | eagle3_keys(taps, draft_vocab_size, target) | flags | extras for taps in readings]


def _taps(folder: Path, top: list[int] | None, nested: list[int] | None, depth: int) -> list[list[int]]:
    """Ids under eagle_config alone count layer outputs for SGLang and SpecForge, and inputs for some others."""
    readings = [top] if top else [[id_ + 1 for id_ in nested], nested] if nested else [list(usual_taps(depth))]
    valid = [taps for taps in readings if taps == sorted(set(taps) & set(range(1, depth)))]
    require(
        valid,
        f"The drafter in {folder} reads the layers {readings[0]}, and they must ascend from 1 to {depth - 1} for "
        "this target. Use its own target.",
    )
    return valid

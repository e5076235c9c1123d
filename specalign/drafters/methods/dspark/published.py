"""Reads the block drafters that DeepSpec, DFlash's own code, SpecForge and speculators save."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.drafters.common.layer_config import window
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published_layers import (
    NESTED,
    is_copy,
    read_layers,
    tidy_vocabulary,
    valid_aux_layer_ids,
)
from specalign.drafters.methods.dspark.config import block_keys
from specalign.target.head import TargetHead

log = logging.getLogger(__name__)


_CONFIDENCE = "confidence_head.proj.weight"
_IDLE_RANK = 64


def recognises(folder: Path, config: dict[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] in ("dspark", "dflash")
    return any(name.endswith(("DSparkModel", "DSparkDraftModel", "DFlashDraftModel")) for name in _classes(config))


def _classes(config: dict[str, Any]) -> list[str]:
    return config.get("architectures") or []


def read(folder: Path, stored: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
    layer, keys = stored.get(NESTED, stored), stored | (stored.get("dflash_config") or {})
    rank = keys.get("markov_rank") or 0
    lacking: dict[str, object] = {
        f"{layer.get('model_type')} layers": layer.get("model_type") not in ("qwen3", "llama"),
        "a sliding window": window(layer),
        "causal blocks": keys.get("causal") or keys.get("is_causal"),
        f"a {keys.get('markov_head_type')} Markov head": rank and keys.get("markov_head_type", "vanilla") != "vanilla",
    }
    config, tensors = read_layers(folder, layer, target, lacking)
    size = keys.get("draft_vocab_size") or config["vocab_size"]
    tidy_vocabulary(tensors, size, config["vocab_size"])
    _drop_shared(folder, tensors, "embed_tokens.weight", target)
    if size == config["vocab_size"]:
        _drop_shared(folder, tensors, "lm_head.weight", target)
    else:
        config["draft_vocab_size"] = size
    # DeepSpec's classes draft from the anchor. vLLM, which serves speculators' format, takes an absent flag as false.
    from_anchor = keys.get("sample_from_anchor", NESTED not in stored and "DSpark" in str(_classes(stored)))
    if not rank and (from_anchor or _CONFIDENCE in tensors):
        # DeepSpec's DFlash. Engines would run it one place off, so it becomes a DSpark whose Markov head adds nothing.
        rank, generator = _IDLE_RANK, torch.Generator().manual_seed(0)
        tensors["markov_head.markov_w1.weight"] = torch.randn(config["vocab_size"], rank, generator=generator)
        tensors["markov_head.markov_w2.weight"] = torch.zeros(size, rank)
    if _CONFIDENCE in tensors:
        # One that does not read the token before gives it no weight.
        missing = config["hidden_size"] + rank - tensors[_CONFIDENCE].shape[1]
        tensors[_CONFIDENCE] = F.pad(tensors[_CONFIDENCE], (0, max(0, missing)))
    ids = keys.get("aux_hidden_state_layer_ids") or [id_ + 1 for id_ in keys["target_layer_ids"]]
    (aux_layer_ids,) = valid_aux_layer_ids(folder, [ids], target)
    config |= block_keys(
        layer["num_hidden_layers"], aux_layer_ids, keys["block_size"], keys["mask_token_id"], rank, from_anchor
    )
    return [(config | ({"enable_confidence_head": _CONFIDENCE in tensors} if rank else {}), tensors)]


def _drop_shared(folder: Path, tensors: dict[str, Tensor], name: str, target: TargetHead) -> None:
    if name not in tensors:
        return
    shared = target.lm_head_weight if name == "lm_head.weight" else target.embedding_weight
    if not is_copy(tensors.pop(name), shared):
        log.warning("%s of %s is not the target's. The target's is used, as in SGLang and llama.cpp.", name, folder)

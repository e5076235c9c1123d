"""Reads heads in the original layout, or in vLLM's."""

import re
from pathlib import Path
from typing import Any

import torch

from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published import read_tensors
from specalign.drafters.methods.medusa.model import NUM_RANKS, make_config
from specalign.target.head import TargetHead
from specalign.utils.errors import require


def recognises(folder: Path, config: dict[str, Any]) -> bool:
    return config.get("model_type") == "medusa" or "medusa_num_heads" in config


def _vllm_name(name: str) -> str:
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", re.sub(r"^medusa_heads?\.", "", name))
    return re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)


def read(folder: Path, stored: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
    tensors = {_vllm_name(name): tensor for name, tensor in read_tensors(folder).items()}
    # Counted from the tensors, because a well-known published config understates its heads.
    layers = [found for name in tensors if (found := re.fullmatch(r"blocks\.(\d+)\.layers\.(\d+)\.weight", name))]
    head = tensors.get("lm_head.weight", tensors.get("lm_heads.0.weight"))
    require(layers and head is not None, f"{folder} has a Medusa config, but not the tensors of Medusa's heads.")
    assert head is not None
    num_heads, depth = (1 + max(int(found[index]) for found in layers) for index in (1, 2))
    if stored.get("model_type") == "medusa" and not stored.get("medusa_fc_bias"):
        for found in layers:
            tensors.setdefault(found[0].replace(".weight", ".bias"), torch.zeros(head.shape[1]))
    config = make_config(target, len(head), num_heads, depth, "lm_head.weight" not in tensors)
    config["hidden_size"] = head.shape[1]
    config["vocab_size"] = stored.get("vocab_size", target.vocab_size) if "token_map" in tensors else len(head)
    # Unmeasured heads get a tree that favours early heads and first guesses.
    guessed = [[0.5 ** (rank + 1) / (k + 1) for rank in range(NUM_RANKS)] for k in range(num_heads)]
    return [(config | {"head_accuracies": stored.get("head_accuracies", guessed)}, tensors)]

"""Converts Medusa heads that were saved in the original trainer's layout, or in vLLM's."""

import re
from pathlib import Path
from typing import Any

import torch

from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published import read_tensors
from specalign.drafters.methods.medusa.config import ACCURACIES_KEY, TOP_K, make_config
from specalign.target.head import TargetHead
from specalign.utils.errors import UserError

_BLOCK_WEIGHT = re.compile(r"blocks\.(?P<head>\d+)\.layers\.(?P<layer>\d+)\.weight")


def convert_published(folder: Path, published: dict[str, Any], target: TargetHead) -> PortableWeights:
    """Converts heads with the config `published` to our config and tensor names, which are vLLM's."""
    tensors = {_vllm_name(name): tensor for name, tensor in read_tensors(folder).items()}
    matches = [_BLOCK_WEIGHT.fullmatch(name) for name in tensors]
    block_weights = [match for match in matches if match]
    lm_head = tensors.get("lm_head.weight", tensors.get("lm_heads.0.weight"))
    if not block_weights or lm_head is None:
        raise UserError(f"{folder} has a Medusa config, but not the tensors of Medusa's heads.")

    # The sizes come from the tensors, because a well-known published config understates its number of heads.
    num_heads = 1 + max(int(match["head"]) for match in block_weights)
    num_layers = 1 + max(int(match["layer"]) for match in block_weights)
    draft_vocab_size = lm_head.shape[0]
    hidden_size = lm_head.shape[1]

    # Our blocks always have biases. In vLLM's layout they are optional.
    if published.get("model_type") == "medusa" and not published.get("medusa_fc_bias"):
        for match in block_weights:
            bias_name = match.group().replace(".weight", ".bias")
            tensors.setdefault(bias_name, torch.zeros(hidden_size))

    config = make_config(
        target,
        draft_vocab_size=draft_vocab_size,
        num_heads=num_heads,
        num_layers=num_layers,
        shares_lm_head="lm_head.weight" in tensors,
    )
    # Record the sizes that the heads were trained for, so that loading can check them against the target's.
    config["hidden_size"] = hidden_size
    if "token_map" in tensors:
        config["vocab_size"] = published.get("vocab_size", target.vocab_size)
    else:
        config["vocab_size"] = draft_vocab_size

    config[ACCURACIES_KEY] = published.get(ACCURACIES_KEY, _default_accuracies(num_heads))
    return config, tensors


def _vllm_name(name: str) -> str:
    """Renames a tensor of the original layout. A name that is already vLLM's stays as it is."""
    name = re.sub(r"^medusa_heads?\.", "", name)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    return re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)


def _default_accuracies(num_heads: int) -> list[list[float]]:
    """Returns accuracies for unmeasured heads. They give a tree that favours early heads and top candidates."""
    return [[0.5 ** (rank + 1) / (head_index + 1) for rank in range(TOP_K)] for head_index in range(num_heads)]

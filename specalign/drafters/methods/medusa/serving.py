"""Says how vLLM runs Medusa heads, and writes the layouts that go beside the export, which is in vLLM's layout."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.engines.registry import SupportByEngine
from specalign.engines.support import Supported
from specalign.target.source import ModelSource

# Folders inside an export.
_ORIGINAL_PATH = "original"
_VLLM_PATH = "vllm"


def support_by_engine(config: dict[str, Any]) -> SupportByEngine:
    """Returns how vLLM runs the heads. No other engine has Medusa."""
    vllm = Supported(
        "medusa",
        path=_VLLM_PATH if _vllm_needs_full_heads(config) else "",
        max_depth=config["num_heads"],
        note="vLLM has Medusa up to 0.32; 0.33 removed it.",
        is_retired=True,
    )
    return {"vllm": vllm}


def _vllm_needs_full_heads(config: dict[str, Any]) -> bool:
    """Returns whether vLLM needs a layout of its own: it supports a draft vocabulary only for a shared LM head."""
    return config.get("original_lm_head") is False and config["truncated_vocab_size"] < config["vocab_size"]


def write_engine_layouts(folder: Path, target: ModelSource) -> dict[str, str]:
    """Adds the original trainer's layout to an export, and vLLM's if needed. Returns a description of each, by path."""
    config, tensors = read_portable(folder)
    blocks = {name: tensor for name, tensor in tensors.items() if name.startswith("blocks.")}
    full_heads = [_full_head(config, tensors, head_index) for head_index in range(config["num_heads"])]

    _write_original_layout(folder, config, blocks, full_heads, target)
    layouts = {_ORIGINAL_PATH: "the layout of FasterDecoding's trainer, with a full-vocabulary matrix for each head"}

    if _vllm_needs_full_heads(config):
        _write_vllm_layout(folder, config, blocks, full_heads)
        layouts[_VLLM_PATH] = "for vLLM, with a full-vocabulary matrix for each head"
    return layouts


def _write_original_layout(
    folder: Path, config: dict[str, Any], blocks: dict[str, Tensor], full_heads: list[Tensor], target: ModelSource
) -> None:
    # There each head is an nn.Sequential of its residual layers and then its LM head.
    num_layers = config["num_hidden_layers"]
    tensors = {re.sub(r"blocks\.(\d+)\.layers\.(\d+)", r"\1.\2.linear", name): blocks[name] for name in blocks}
    for head_index, weight in enumerate(full_heads):
        tensors[f"{head_index}.{num_layers}.weight"] = weight

    original_config = {
        "medusa_num_heads": config["num_heads"],
        "medusa_num_layers": num_layers,
        "base_model_name_or_path": target.name,
    }
    write_portable(folder / _ORIGINAL_PATH, original_config, tensors, file="medusa_lm_head.safetensors")


def _write_vllm_layout(
    folder: Path, config: dict[str, Any], blocks: dict[str, Tensor], full_heads: list[Tensor]
) -> None:
    lm_heads = {f"lm_heads.{head_index}.weight": weight for head_index, weight in enumerate(full_heads)}
    vllm_config = config | {"truncated_vocab_size": config["vocab_size"]}
    write_portable(folder / _VLLM_PATH, vllm_config, blocks | lm_heads)


def _full_head(config: dict[str, Any], tensors: dict[str, Tensor], head_index: int) -> Tensor:
    """Expands one head's LM head to [target vocabulary, hidden].

    Tokens outside the draft vocabulary get the mean of its rows, so they never have the highest logit.
    """
    name = "lm_head.weight" if config["original_lm_head"] else f"lm_heads.{head_index}.weight"
    weight = tensors[name]

    mean_row = weight.float().mean(0).to(weight.dtype)
    full_weight = mean_row.repeat(config["vocab_size"], 1)
    draft_token_ids = tensors.get("token_map", slice(None))
    full_weight[draft_token_ids] = weight
    return full_weight

"""The portable layout is vLLM's. The original layout is written beside it."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.methods.medusa.settings import Settings
from specalign.engines.registry import SupportByEngine, Supported
from specalign.target.source import ModelSource


def outline(settings: Settings, target: ModelSource) -> dict[str, Any]:
    return {"num_heads": settings.num_heads}


def routes(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    path, note = "vllm" if _needs_full_heads(config) else "", "vLLM has Medusa up to 0.32; 0.33 removed it."
    return {"vllm": Supported("medusa", path, max_depth=config["num_heads"], note=note, is_retired=True)}


def _needs_full_heads(config: dict[str, Any]) -> bool:
    """vLLM reduces the vocabulary only of a head that all share."""
    return config.get("original_lm_head") is False and config["truncated_vocab_size"] < config["vocab_size"]


def write_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    config, tensors = read_portable(folder)
    num_heads, depth = config["num_heads"], config["num_hidden_layers"]
    blocks = {name: tensor for name, tensor in tensors.items() if name.startswith("blocks.")}
    heads = [_full_head(config, tensors, k) for k in range(num_heads)]
    original = {re.sub(r"blocks\.(\d+)\.layers\.(\d+)", r"\1.\2.linear", name): t for name, t in blocks.items()}
    original |= {f"{k}.{depth}.weight": head for k, head in enumerate(heads)}
    keys = {"medusa_num_heads": num_heads, "medusa_num_layers": depth, "base_model_name_or_path": target.name}
    write_portable(folder / "original", keys, original, "medusa_lm_head.safetensors")
    layouts = {"original": "the layout of FasterDecoding's trainer, with a full-vocabulary matrix for each head"}
    if _needs_full_heads(config):
        full = blocks | {f"lm_heads.{k}.weight": head for k, head in enumerate(heads)}
        write_portable(folder / "vllm", config | {"truncated_vocab_size": config["vocab_size"]}, full)
        layouts["vllm"] = "for vLLM, with a full-vocabulary matrix for each head"
    return layouts


def _full_head(config: dict[str, Any], tensors: dict[str, Tensor], k: int) -> Tensor:
    """Tokens outside a reduced vocabulary get the mean of its rows, which never has the highest logit."""
    head = tensors["lm_head.weight" if config["original_lm_head"] else f"lm_heads.{k}.weight"]
    full = head.float().mean(0).to(head.dtype).repeat(config["vocab_size"], 1)
    full[tensors.get("token_map", slice(None))] = head
    return full

"""The portable layout is vLLM's. The original layout is written beside it."""

from pathlib import Path
from typing import Any

from specalign.drafters.medusa.settings import Settings
from specalign.drafters.portable import read_portable, write_portable
from specalign.serving.engines import Route, Routes
from specalign.target.source import ModelSource


def outline(settings: Settings, target: ModelSource) -> dict[str, Any]:
    return {"num_heads": settings.num_heads}


def routes(config: dict[str, Any], target: ModelSource) -> Routes:
    note = "vLLM has Medusa up to 0.32; 0.33 removed it."
    return {"vllm": Route("medusa", max_depth=config["num_heads"], note=note, is_retired=True)}


def write_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    config, tensors = read_portable(folder)
    num_heads, depth, original = config["num_heads"], config["num_hidden_layers"], {}
    for k in range(num_heads):
        for name in (f"{j}.{kind}" for j in range(depth) for kind in ("weight", "bias")):
            original[f"{k}.{name.replace('.', '.linear.')}"] = tensors[f"blocks.{k}.layers.{name}"]
        head = tensors["lm_head.weight" if config["original_lm_head"] else f"lm_heads.{k}.weight"]
        # This layout has a row for every token. The mean of the drafted rows never has the highest logit.
        full = head.float().mean(0).to(head.dtype).repeat(config["vocab_size"], 1)
        full[tensors.get("token_map", slice(None))] = head
        original[f"{k}.{depth}.weight"] = full
    keys = {"medusa_num_heads": num_heads, "medusa_num_layers": depth, "base_model_name_or_path": target.name}
    write_portable(folder / "original", keys, original, "medusa_lm_head.safetensors")
    return {"original": "the layout of FasterDecoding's trainer, with a full-vocabulary matrix for each head"}

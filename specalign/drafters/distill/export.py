"""A checkpoint is a PEFT adapter. The export is the merged model, with the adapter in a folder inside it."""

import copy
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from transformers import GenerationConfig

from specalign.drafters.distill.alignment import Alignment
from specalign.drafters.distill.model import BASE_FILE, LoraDraft
from specalign.drafters.stored import ADAPTER, CHECKSUMS, RESUME
from specalign.errors import require
from specalign.files import read_json, write_json, write_tensors
from specalign.target.loading import attach_adapter, stored_dtype
from specalign.target.source import ModelSource


def save(module: LoraDraft, folder: Path) -> None:
    config = copy.deepcopy(module.adapted.peft_config["default"])
    config.base_model_name_or_path, config.revision = module.source.name, module.source.revision
    config.inference_mode = True
    config.save_pretrained(str(folder))
    tensors = get_peft_model_state_dict(module.adapted, save_embedding_layers=False)
    # Tied token rows appear under two names, and safetensors refuses shared memory.
    tensors = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    write_json(folder / BASE_FILE, module.source.identity() | {"alignment": asdict(module.alignment)})


def merged_model(checkpoint: Path, trust_remote_code: bool) -> tuple[Any, ModelSource]:
    """On the CPU in fp32, with values rounded to the base's dtype: a checkpoint drafts exactly as its export will."""
    base = read_json(checkpoint / BASE_FILE)
    source = ModelSource.find(base["model"], base["revision"], trust_remote_code)
    require(
        source.fingerprint == base["fingerprint"],
        f"{source.name} has changed since the adapter in {checkpoint} was trained on it. Restore it, or train again.",
    )
    model = Alignment(**base["alignment"]).load(source, torch.device("cpu"), torch.float32)
    model = attach_adapter(model, checkpoint).merge_and_unload().requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(stored_dtype(source)))
    return model, source


def export(checkpoint: Path, folder: Path, target: ModelSource) -> None:
    model, source = merged_model(checkpoint, target.trust_remote_code)
    # Engines compare these between draft and target, and a base model's differ from its chat fine-tune's.
    special_ids = _special_ids(target)
    model.config.update(special_ids)
    # The base's sampling defaults may be ones that transformers loads but refuses to save.
    model.generation_config = GenerationConfig(**special_ids)
    # Saving imports DeepSpeed, which otherwise warns that it found no GPU.
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    model.to(stored_dtype(source)).save_pretrained(folder)
    target.tokenizer.save_pretrained(folder)
    shutil.copytree(checkpoint, folder / ADAPTER, ignore=shutil.ignore_patterns(RESUME, CHECKSUMS))


def _special_ids(target: ModelSource) -> dict[str, Any]:
    stops, config = sorted(target.stop_ids), target.generation_config
    return {
        "bos_token_id": config.bos_token_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": config.pad_token_id if (config.pad_token_id or 0) >= 0 else None,
    }

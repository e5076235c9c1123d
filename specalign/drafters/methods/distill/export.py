"""A checkpoint is a PEFT adapter. The export is the merged model, with the adapter in a folder inside it."""

import copy
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.formats.manifest import ADAPTER, CHECKSUMS, RESUME
from specalign.drafters.methods.distill.model import BASE_FILE, LoraDraft
from specalign.target.derived import DERIVED_FOLDER, round_if_marked, save_model
from specalign.target.loading import attach_adapter, stored_dtype
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.files import read_json, write_json, write_tensors


def save(module: LoraDraft, folder: Path) -> None:
    config = copy.deepcopy(module.adapted.peft_config["default"])
    config.base_model_name_or_path, config.revision = module.source.name, module.source.revision
    config.inference_mode = True
    config.save_pretrained(str(folder))
    tensors = get_peft_model_state_dict(module.adapted, save_embedding_layers=False)
    # Tied token rows appear under two names, and safetensors refuses shared memory.
    tensors = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    write_json(folder / BASE_FILE, asdict(module.source.identity()) | {"alignment": asdict(module.alignment)})


def merged_model(checkpoint: Path, trust_remote_code: bool) -> tuple[Any, ModelSource]:
    """On the CPU in fp32, with values rounded to the base's dtype: a checkpoint drafts exactly as its export will."""
    base = read_json(checkpoint / BASE_FILE)
    # A draft that was made inside the run has moved with it.
    inside = checkpoint.parent.parent.parent.joinpath(*Path(base["model"]).parts[-2:])
    is_inside = inside.parent.name == DERIVED_FOLDER and inside.is_dir()
    source = ModelSource.find(str(inside) if is_inside else base["model"], base["revision"], trust_remote_code)
    require(
        source.fingerprint == base["fingerprint"],
        f"{source.name} has changed since the adapter in {checkpoint} was trained on it. Restore it, or train again.",
    )
    model = VocabularyAlignment(**base["alignment"]).load(source, torch.device("cpu"), torch.float32)
    model = attach_adapter(model, checkpoint).merge_and_unload().requires_grad_(False)
    round_if_marked(model)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(stored_dtype(source)))
    return model, source


def export(checkpoint: Path, folder: Path, target: ModelSource) -> None:
    model, source = merged_model(checkpoint, target.trust_remote_code)
    save_model(model.to(stored_dtype(source)), target, folder)
    shutil.copytree(checkpoint, folder / ADAPTER, ignore=shutil.ignore_patterns(RESUME, CHECKSUMS))

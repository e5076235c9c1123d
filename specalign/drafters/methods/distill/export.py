"""Saves checkpoints as PEFT adapters, and merges them into the draft model for an export."""

import copy
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.formats.manifest import ADAPTER, CHECKSUMS, RESUME
from specalign.drafters.methods.distill.config import ADAPTER_WEIGHTS_FILE, BASE_FILE
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.target.adapters import attach_adapter
from specalign.target.derived import DERIVED_FOLDER, round_if_marked, save_model
from specalign.target.placement import stored_dtype
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.files import read_json, write_json, write_tensors


def save_adapter(module: LoraDraft, folder: Path) -> None:
    """Writes the adapter in PEFT's format, with a `BASE_FILE` that identifies its base model."""
    config = copy.deepcopy(module.adapted.peft_config["default"])
    config.base_model_name_or_path = module.source.name
    config.revision = module.source.revision
    config.inference_mode = True
    config.save_pretrained(str(folder))

    tensors = get_peft_model_state_dict(module.adapted, save_embedding_layers=False)
    # Tied token rows appear under two names, and safetensors refuses shared memory.
    tensors = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
    write_tensors(folder / ADAPTER_WEIGHTS_FILE, tensors, {"format": "pt"})

    base = asdict(module.source.identity()) | {"alignment": asdict(module.alignment)}
    write_json(folder / BASE_FILE, base)


def export_merged_model(checkpoint: Path, folder: Path, target: ModelSource) -> None:
    """Writes the merged model as an ordinary transformers model, with the adapter alone in a subfolder."""
    model, source = load_merged_model(checkpoint, target.trust_remote_code)
    save_model(model.to(stored_dtype(source)), target, folder)
    shutil.copytree(checkpoint, folder / ADAPTER, ignore=shutil.ignore_patterns(RESUME, CHECKSUMS))


def load_merged_model(checkpoint: Path, trust_remote_code: bool) -> tuple[Any, ModelSource]:
    """Merges a checkpoint's adapter into its base model. Returns that model, on the CPU in fp32, and the base's source.

    The weights are rounded to the base's stored dtype, so that a checkpoint drafts exactly as its export will.
    """
    base = read_json(checkpoint / BASE_FILE)
    source = ModelSource.find(_locate_base_model(checkpoint, base["model"]), base["revision"], trust_remote_code)
    require(
        source.fingerprint == base["fingerprint"],
        f"{source.name} has changed since the adapter in {checkpoint} was trained on it. Restore it, or train again.",
    )

    alignment = VocabularyAlignment(**base["alignment"])
    model = alignment.load(source, torch.device("cpu"), torch.float32)
    model = attach_adapter(model, checkpoint).merge_and_unload().requires_grad_(False)

    round_if_marked(model)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(stored_dtype(source)))
    return model, source


def _locate_base_model(checkpoint: Path, recorded_name: str) -> str:
    """Returns the base model's name or path. One that was derived from the target is in the run, and moves with it."""
    run_folder = checkpoint.parent.parent.parent
    inside_run = run_folder.joinpath(*Path(recorded_name).parts[-2:])
    if inside_run.parent.name == DERIVED_FOLDER and inside_run.is_dir():
        return str(inside_run)
    return recorded_name

"""config.json and model.safetensors, for drafters that are not transformers models."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from specalign.errors import UserError, require, summary
from specalign.files import read_json, write_json, write_tensors
from specalign.target.loading import stored_dtype
from specalign.target.model import LanguageModel
from specalign.target.source import ModelSource


def serving_dtype(target: ModelSource) -> str:
    return str(stored_dtype(target)).removeprefix("torch.")


def write_portable(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    write_json(folder / "config.json", config)
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_tensors(folder / "model.safetensors", contiguous, {"format": "pt"})


def read_portable(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Weights come back in the config's dtype, so an fp32 checkpoint drafts exactly as its export will."""
    config = read_json(folder / "config.json")
    try:
        tensors = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights in {folder}: {summary(error)}. Export the drafter again.") from error
    dtype = getattr(torch, config["dtype"])
    return config, {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def export_portable(checkpoint: Path, folder: Path, target: ModelSource) -> None:
    write_portable(folder, *read_portable(checkpoint))


def require_target_shape(folder: Path, trained: dict[str, int], actual: dict[str, int]) -> None:
    require(
        trained == actual,
        f"The drafter in {folder} was trained for a target with {trained}, and this one has {actual}. Use its own "
        "target, or train a drafter for this one.",
    )


def load_for_drafting(module: nn.Module, tensors: dict[str, Tensor], folder: Path, target: LanguageModel) -> None:
    """Fills `module`, built on the meta device, and puts it on the target's device and kernel path."""
    expected = {name: tensor.shape for name, tensor in module.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    odd = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
    require(not odd, f"{folder} has missing, extra or misshapen tensors: {', '.join(odd[:5])}. Export it again.")
    module.load_state_dict(tensors, assign=True)
    module.to(target.device, target.placement.dtype).eval().requires_grad_(False)
    target.placement.linear.pack(module)

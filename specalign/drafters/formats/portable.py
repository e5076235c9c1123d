"""The portable layout, a config.json and a model.safetensors, for drafters that are not transformers models."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specalign.target.placement import stored_dtype
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import read_json, write_json, write_tensors

PortableWeights = tuple[dict[str, Any], dict[str, Tensor]]  # a drafter's config, and its tensors by name


def serving_dtype(target: ModelSource) -> str:
    """Returns the `dtype` for a drafter's config: the one that the target's weights are stored in."""
    return str(stored_dtype(target)).removeprefix("torch.")


def write_portable(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], file: str = "model.safetensors"
) -> None:
    """Writes the config and the tensors. The tensors keep their dtype, whichever the config names."""
    write_json(folder / "config.json", config)

    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_tensors(folder / file, contiguous, {"format": "pt"})


def read_portable(folder: Path) -> PortableWeights:
    """Reads the config and the tensors, and casts the tensors to the config's dtype."""
    config = read_json(folder / "config.json")
    try:
        tensors = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Export the drafter again."
        ) from error
    return as_served(config, tensors)


def as_served(config: dict[str, Any], tensors: dict[str, Tensor]) -> PortableWeights:
    """Casts the weights to the config's dtype, so that an fp32 checkpoint drafts exactly as its export will."""
    dtype = getattr(torch, config["dtype"])
    return config, {name: _cast_if_floating(tensor, dtype) for name, tensor in tensors.items()}


def read_warm_start(folder: Path, target: ModelSource) -> PortableWeights:
    """Reads a drafter to train further: fp32 copies of its weights, and its config with this target's dtype."""
    config, tensors = read_portable(folder)
    copies = {name: _cast_if_floating(tensor, torch.float32).clone() for name, tensor in tensors.items()}
    return config | {"dtype": serving_dtype(target)}, copies


def _cast_if_floating(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a weight, and leaves a vocabulary map as it is."""
    return tensor.to(dtype) if tensor.is_floating_point() else tensor

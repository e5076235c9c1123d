"""Reads the weight files of a published drafter, which is one that another trainer saved."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from specalign.utils.errors import UserError, first_line, require

# The names of pickled weights, in order of preference. A trainer's folder also holds pickles that are not weights.
PICKLES = ("pytorch_model*.bin", "medusa_lm_head.pt", "model.pt", "model.bin")


def tensor_names(folder: Path) -> list[str]:
    """Lists the tensors in the folder's safetensors files. An unreadable file gives none, and loading reports it."""
    names: list[str] = []
    try:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names += file.keys()
    except (OSError, SafetensorError):
        return []
    return names


def weight_files(folder: Path) -> list[Path]:
    """Returns the folder's safetensors files or, if it has none, its pickled weights."""
    patterns = ("*.safetensors", *PICKLES)
    for pattern in patterns:
        if paths := sorted(folder.glob(pattern)):
            return paths
    raise UserError(f"{folder} has no weights. They are looked for as {', '.join(patterns)}.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Reads the tensors of all the folder's weight files onto the CPU."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(folder):
        tensors |= _read_file(path)
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        unpickled = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's message is not passed on, because it advises loading the file unsafely.
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Reading the rest could run code, so it is refused. Ask "
            "its author for safetensors."
        ) from error
    except Exception as error:  # a damaged pickle fails in many ways
        raise UserError(f"Cannot read {path}: {first_line(error)}. Fetch it again.") from error

    require(
        isinstance(unpickled, dict) and all(isinstance(tensor, Tensor) for tensor in unpickled.values()),
        f"{path} is not a set of named tensors. Give the drafter's weights, not a trainer's state.",
    )
    # A pickle's tensors may share memory, and safetensors refuses to save those.
    return {name: tensor.detach().clone() for name, tensor in unpickled.items()}

"""The weights of a drafter that another trainer saved."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from specalign.utils.errors import UserError, first_line, require

# In order of preference. A trainer's folder also holds pickles that are not weights.
PICKLES = ("pytorch_model*.bin", "medusa_lm_head.pt", "model.pt", "model.bin")


def tensor_names(folder: Path) -> list[str]:
    """Those in the folder's safetensors files; none if a file is unreadable, which loading reports."""
    names: list[str] = []
    try:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names += file.keys()
    except (OSError, SafetensorError):
        return []
    return names


def weight_files(folder: Path) -> list[Path]:
    patterns = ("*.safetensors", *PICKLES)
    paths = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    require(paths, f"{folder} has no weights. They are looked for as {', '.join(patterns)}.")
    return paths


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {name: tensor for path in weight_files(folder) for name, tensor in _read(path).items()}


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises loading it unsafely.
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Reading the rest could run code, so it is refused. Ask "
            "its author for safetensors."
        ) from error
    except Exception as error:  # a damaged pickle fails in many ways
        raise UserError(f"Cannot read {path}: {first_line(error)}. Fetch it again.") from error
    require(
        isinstance(loaded, dict) and all(isinstance(tensor, Tensor) for tensor in loaded.values()),
        f"{path} is not a set of named tensors. Give the drafter's weights, not a trainer's state.",
    )
    # A pickle's tensors may share memory, which safetensors refuses.
    return {name: tensor.detach().clone() for name, tensor in loaded.items()}

"""Lists the tensors in a model's safetensors files, without reading their values."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from specalign.utils.errors import UserError, first_line
from specalign.utils.files import read_json

INDEX = "model.safetensors.index.json"

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class StoredTensor(NamedTuple):
    path: Path
    dtype: str  # as safetensors names it
    shape: list[int]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns where each tensor of the folder is, by its name. Where there is an index, only its files count."""
    paths = sorted(folder.glob("*.safetensors"))
    if (folder / INDEX).exists():
        listed = set(read_json(folder / INDEX)["weight_map"].values())
        paths = [path for path in paths if path.name in listed]

    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    header = file.get_slice(name)
                    tensors[name] = StoredTensor(path, header.get_dtype(), header.get_shape())
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Download or save it again.") from error
    return tensors


def commonest_float_dtype(folder: Path) -> torch.dtype | None:
    """Returns the dtype of most of the folder's unquantised weights, or None if it has none."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in stored_tensors(folder).values():
        if tensor.dtype in _FLOAT_DTYPES:
            counts[_FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)

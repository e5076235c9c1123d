"""Reads a head from a model's files, and turns it back into tensors of the same names, shapes and dtypes."""

import re
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from specalign.drafters.methods.mtp.layout import HeadLayout
from specalign.drafters.methods.mtp.model import HeadWeights
from specalign.target.weight_files import stored_tensors
from specalign.utils.errors import require

# A checkpoint may have a tensor for each expert, where transformers stacks them all.
_ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>gate|up|down)_proj\.weight")

# Block-wise FP8, as DeepSeek-V3 is published in, stores one factor for each square block of a weight.
_FP8 = torch.float8_e4m3fn
_SCALE_SUFFIX = "_scale_inv"
_FP8_BLOCK_SIZE = 128


def read_head(folder: Path, layout: HeadLayout) -> dict[str, Tensor]:
    """Returns the head's tensors as they are stored. They are mapped from the files, and not copied."""
    stored = stored_tensors(folder)
    names_by_path = defaultdict(list)
    for name in layout.names_among(stored):
        names_by_path[stored[name].path].append(name)

    tensors: dict[str, Tensor] = {}
    for path, names in names_by_path.items():
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in names}
    return tensors


def require_matching(module: HeadWeights, layout: HeadLayout, stored: dict[str, Tensor], folder: Path) -> None:
    """Raises `UserError` unless the stored tensors give each of the module's weights once."""
    weights = module.state_dict()
    num_missing = {name: weight.numel() for name, weight in weights.items()}
    for name in _weight_names(stored):
        tensor = stored[name]
        require(
            tensor.is_floating_point() and (tensor.itemsize > 1 or _is_block_fp8(name, stored)),
            f"The MTP head in {folder} is quantised ({name} is {tensor.dtype}). Only FP8 in blocks of "
            f"{_FP8_BLOCK_SIZE} can be tuned; give a 16-bit form of the target.",
        )
        weight_name, part = _find_part(weights, layout.module_name(name))
        require(
            part is not None and part.shape == tensor.shape,
            f"The MTP head in {folder} does not fit the target: it has {name} of shape {list(tensor.shape)}.",
        )
        num_missing[weight_name] -= tensor.numel()

    missing = [name for name, count in num_missing.items() if count]
    require(not missing, f"The MTP head in {folder} lacks tensors for {missing[:3]}. Save or fetch it again.")


@torch.no_grad()
def load_into(module: HeadWeights, layout: HeadLayout, stored: dict[str, Tensor], folder: Path) -> None:
    """Copies the stored tensors into a module whose weights are allocated."""
    require_matching(module, layout, stored, folder)
    weights = module.state_dict()
    for name in _weight_names(stored):
        _, part = _find_part(weights, layout.module_name(name))
        assert part is not None
        tensor = stored[name].to(part.device)
        if tensor.dtype is _FP8:
            tensor = tensor.float() * _by_element(stored[name + _SCALE_SUFFIX].to(part.device), tensor.shape)
        require(tensor.isfinite().all(), f"{name} in {folder} is not finite. Save or fetch it again.")
        part.copy_(tensor)


@torch.no_grad()
def to_stored(module: HeadWeights, layout: HeadLayout, start: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of `start`, with the module's values in place of those that are trained."""
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    tensors = dict(start)
    for name in _weight_names(start):
        _, part = _find_part(trained, layout.module_name(name))
        if part is None:
            continue
        if start[name].dtype is _FP8:
            scales = start[name + _SCALE_SUFFIX]
            tensors[name], tensors[name + _SCALE_SUFFIX] = _to_block_fp8(part.cpu(), scales)
        else:
            tensors[name] = part.to("cpu", start[name].dtype, copy=True)
    return tensors


def _weight_names(stored: dict[str, Tensor]) -> list[str]:
    return [name for name in stored if not name.endswith(_SCALE_SUFFIX)]


def _find_part(weights: dict[str, Tensor] | dict[str, torch.nn.Parameter], name: str) -> tuple[str, Tensor | None]:
    """Returns the name of the weight that holds a stored tensor, and a view of its part, or None if none does."""
    match = _ONE_EXPERT.fullmatch(name)
    if match is None:
        return name, weights.get(name)

    is_down = match["projection"] == "down"
    name = f"{match['experts']}.{'down_proj' if is_down else 'gate_up_proj'}"
    if name not in weights or int(match["index"]) >= len(weights[name]):
        return name, None

    expert = weights[name][int(match["index"])]
    return name, expert if is_down else expert.chunk(2)[match["projection"] == "up"]


def _is_block_fp8(name: str, stored: dict[str, Tensor]) -> bool:
    num_blocks = [-(-size // _FP8_BLOCK_SIZE) for size in stored[name].shape]
    scales = stored.get(name + _SCALE_SUFFIX)
    return stored[name].dtype is _FP8 and scales is not None and list(scales.shape) == num_blocks


def _by_element(scales: Tensor, shape: torch.Size) -> Tensor:
    repeated = scales.float().repeat_interleave(_FP8_BLOCK_SIZE, 0).repeat_interleave(_FP8_BLOCK_SIZE, 1)
    return repeated[: shape[0], : shape[1]]


def _to_block_fp8(weight: Tensor, old_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps each block's scale, so that an unchanged weight is not rounded again. One that has overflowed doubles."""
    largest = F.max_pool2d(weight.abs()[None], _FP8_BLOCK_SIZE, ceil_mode=True)[0]
    limit = torch.finfo(_FP8).max
    scales = old_scales.float().clamp(min=torch.finfo(torch.float32).tiny)

    # A value within half a step of the limit rounds to it.
    num_doublings = (largest / scales / (limit * 1.03)).log2().ceil().clamp(min=0)
    scales = scales * 2**num_doublings
    return (weight / _by_element(scales, weight.shape)).clamp(-limit, limit).to(_FP8), scales.to(old_scales.dtype)

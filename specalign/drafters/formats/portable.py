"""config.json and model.safetensors, for drafters that are not transformers models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specalign.drafters.module import DrafterModule
from specalign.target.loading import stored_dtype
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import read_json, write_json, write_tensors

PortableWeights = tuple[dict[str, Any], dict[str, Tensor]]  # a config, and its tensors


def serving_dtype(target: ModelSource) -> str:
    return str(stored_dtype(target)).removeprefix("torch.")


def write_portable(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], file: str = "model.safetensors"
) -> None:
    write_json(folder / "config.json", config)
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_tensors(folder / file, contiguous, {"format": "pt"})


def read_portable(folder: Path) -> PortableWeights:
    config = read_json(folder / "config.json")
    try:
        return as_served(config, load_file(folder / "model.safetensors"))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Export the drafter again."
        ) from error


def as_served(config: dict[str, Any], tensors: dict[str, Tensor]) -> PortableWeights:
    """In the config's dtype, so an fp32 checkpoint drafts exactly as its export will."""
    dtype = getattr(torch, config["dtype"])
    return config, {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def read_warm_start(folder: Path, target: ModelSource) -> PortableWeights:
    """For a warm start: fp32 copies, and a config for this target's dtype."""
    config, tensors = read_portable(folder)
    copies = {name: (t.float() if t.is_floating_point() else t).clone() for name, t in tensors.items()}
    return config | {"dtype": serving_dtype(target)}, copies


def require_target_shape(folder: Path, trained: dict[str, int], actual: dict[str, int]) -> None:
    require(
        trained == actual,
        f"The drafter in {folder} was trained for a target with {trained}, and this one has {actual}. Use its own "
        "target, or train a drafter for this one.",
    )


def require_nonzero_tensors(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, may_be_zero: tuple[str, ...] = ()
) -> None:
    """A tensor that was never gathered or written loads without complaint, and only lowers acceptance."""
    for name, tensor in tensors:
        is_blank = not (tensor.any() or name.endswith("bias") or name.startswith(may_be_zero))
        require(
            not tensor.is_floating_point() or (tensor.isfinite().all() and not is_blank),
            f"{folder} has an empty tensor: {name} is all zero or not finite. Export or fetch it again.",
        )


def load_checked_weights(module: DrafterModule, tensors: dict[str, Tensor], folder: Path) -> None:
    """`module` takes these tensors as its own, and may have been built on the meta device."""
    expected = {name: tensor.shape for name, tensor in module.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    odd = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
    require(not odd, f"{folder} has missing, extra or misshapen tensors: {', '.join(odd[:5])}. Export it again.")
    require_nonzero_tensors(tensors.items(), folder, module.may_be_zero)
    module.load_state_dict(tensors, assign=True)
    require(module.has_sound_vocabulary(), f"The vocabulary map in {folder} is damaged. Export or fetch it again.")


def load_for_drafting(module: DrafterModule, tensors: dict[str, Tensor], folder: Path, target: ModelRunner) -> None:
    """Fills `module`, and puts it on the target's device and kernel path."""
    load_checked_weights(module, tensors, folder)
    module.to(target.device, target.placement.dtype).eval().requires_grad_(False)
    target.placement.linear.pack(module)

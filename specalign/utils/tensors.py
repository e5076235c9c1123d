"""Works on all the tensors inside nested tuples, named tuples and dicts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Returns `value` with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Lists the tensors in `value`, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def to_host(value: Any) -> Any:
    """Returns `value` with NumPy arrays in place of its tensors. All of them come in one read of the device."""
    # float64 holds every token id and every float32 exactly.
    joined = torch.cat([tensor.flatten().double() for tensor in tensors_in(value)]).numpy(force=True)
    offset = 0

    def take(tensor: Tensor) -> Any:
        nonlocal offset
        array = joined[offset : offset + tensor.numel()].reshape(tensor.shape)
        offset += tensor.numel()
        return array if tensor.is_floating_point() else array.astype(int)

    return map_tensors(take, value)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copies nested lists or an array to the device, without making the host wait for the device."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)

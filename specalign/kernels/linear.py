"""Inference-only linear layers with packed weights. Their reference is `F.linear`.

On a CPU the stock layer costs about three times as much for four tokens as for one, which cancels speculation.
"""

import ctypes
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specalign.kernels.arena import Arena
from specalign.kernels.int8 import to_int8
from specalign.kernels.native import NativeKernel, load_native
from specalign.kernels.path import LINEAR_KERNELS, KernelPath
from specalign.utils.errors import require, require_choice

_SLABS, _RUN = 4, 2  # as in c/linear.h


class Matrix(ctypes.Structure):
    """As in c/linear.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "bias", "scales")),
        *((name, ctypes.c_int64) for name in ("depth", "width", "weight_bytes")),
    )


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class PanelLinear(nn.Module):
    """The native kernel. Weights are kept in the narrowest form that loses nothing: int8 if allowed, bf16 or fp32."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, kernel: NativeKernel, arena: Arena | None = None, int8: bool = False
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias, self.kernel = None if bias is None else bias.float().contiguous(), kernel
        weight, num_threads, self._scales = weight.float().contiguous(), torch.get_num_threads(), None
        if int8 and torch.equal(torch.mul(*(parts := to_int8(weight))), weight):
            weight, self._scales, self.dtype = parts[0].float(), parts[1], torch.int8
        else:
            is_bf16 = kernel.library.fits_bf16(weight.data_ptr(), weight.numel(), num_threads)
            self.dtype = torch.bfloat16 if is_bf16 else torch.float32
        line = (kernel.lanes, 2) if self.dtype is torch.bfloat16 else (2, kernel.lanes)
        counts = math.ceil(self.out_features / (2 * kernel.lanes)), math.ceil(self.in_features / (_SLABS * _RUN))
        self._panels = (arena or Arena()).empty((_SLABS, *counts, _RUN, *line), self.dtype)
        sizes = self.in_features, self.out_features, self.dtype.itemsize
        self.matrix = Matrix(*map(address, (self._panels, self.bias, self._scales)), *sizes)
        kernel.library.pack(ctypes.byref(self.matrix), weight.data_ptr(), num_threads)

    @functools.cached_property
    def weight(self) -> Tensor:
        halves = self._panels.transpose(4, 5) if self.dtype is torch.bfloat16 else self._panels
        padded = halves.permute(1, 4, 5, 2, 0, 3).flatten(3).flatten(0, 2)
        weight = padded[: self.out_features, : self.in_features].float().contiguous()
        return weight if self._scales is None else weight * self._scales

    def forward(self, x: Tensor) -> Tensor:
        # The kernel takes raw pointers, so nothing below this line would notice a wrong input.
        if x.dtype is not torch.float32 or x.shape[-1] != self.in_features or not x.is_cpu or x.requires_grad:
            raise TypeError(f"expected fp32 CPU rows of {self.in_features} with no gradient, got {x.dtype} {x.shape}")
        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], self.out_features))
        pointers = ctypes.byref(self.matrix), x.data_ptr(), y.data_ptr()
        if self.kernel.library.linear(*pointers, x.numel() // self.in_features, torch.get_num_threads()):
            raise MemoryError
        return y


class OneDnnLinear(nn.Module):
    """oneDNN with fp32 weights reordered once, for machines that cannot build the native kernel."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 4)

    @functools.cached_property
    def weight(self) -> Tensor:
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty((*x.shape[:-1], self.out_features))
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._packed, self.bias, "none", [], "")


@dataclass(frozen=True)
class LinearPath(KernelPath):
    takes_int8: bool = False  # for a draft whose weights fit

    def pack(self, module: nn.Module, arena: Arena | None = None) -> None:
        """Swaps every plain linear layer below `module`, in place."""
        if self.name == "stock":
            return
        arena = arena or Arena()
        for name, child in module.named_children():
            # Subclasses are left alone: they have a forward of their own.
            if type(child) in (nn.Linear, Conv1D):
                setattr(module, name, self._packed(child, arena))
            else:
                self.pack(child, arena)

    def _packed(self, layer: nn.Module, arena: Arena) -> nn.Module:
        parameters = {name: value.detach() for name, value in layer.named_parameters()}
        weight = parameters["weight"].T if isinstance(layer, Conv1D) else parameters["weight"]
        kernel = load_native() if self.name == "native" else None
        if isinstance(kernel, NativeKernel):
            return PanelLinear(weight, parameters.get("bias"), kernel, arena, self.takes_int8)
        return OneDnnLinear(weight, parameters.get("bias"))


def choose_linear_path(requested: str, device: torch.device, dtype: torch.dtype) -> LinearPath:
    require_choice("target.linear_kernel", requested, LINEAR_KERNELS)
    reason = None
    for name in ("native", "onednn") if requested == "auto" else (requested,):
        unsupported_reason = _obstacle(name, device, dtype)
        if unsupported_reason is None:
            return LinearPath(name, reason if requested in ("auto", "native") else "as requested")
        require(requested == "auto", f"target.linear_kernel={requested} cannot run: {unsupported_reason}. Use auto.")
        reason = reason or unsupported_reason
    return LinearPath("stock", reason if device.type == "cpu" else None)


def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "stock":
        return None
    if device.type != "cpu" or dtype != torch.float32:
        return "packed weights need float32 arithmetic on a CPU"
    if name == "native":
        kernel = load_native()
        return kernel if isinstance(kernel, str) else None
    return None if hasattr(torch.ops.mkldnn, "_reorder_linear_weight") else "this PyTorch build has no oneDNN"

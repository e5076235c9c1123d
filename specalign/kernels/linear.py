"""Inference-only linear layers with packed weights. Their reference is `F.linear`.

On a CPU the stock layer costs about three times as much for four tokens as for one, which cancels speculation.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specalign.errors import require, require_choice
from specalign.kernels.native import NativeKernel, load_native


class PanelLinear(nn.Module):
    """The native kernel. Weights are kept in bf16 when that loses nothing, and in fp32 otherwise."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kernel: NativeKernel) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias, self._kernel = bias, kernel
        narrow = weight.bfloat16()
        self.is_bf16 = torch.equal(narrow.float(), weight)
        padded = F.pad(narrow if self.is_bf16 else weight, (0, 0, 0, -self.out_features % (2 * kernel.lanes)))
        halves = padded.reshape(-1, 2, kernel.lanes, self.in_features)
        self._panels = halves.permute((0, 3, 2, 1) if self.is_bf16 else (0, 3, 1, 2)).contiguous()

    @functools.cached_property
    def weight(self) -> Tensor:
        halves = self._panels.permute((0, 3, 2, 1) if self.is_bf16 else (0, 2, 3, 1))
        return halves.reshape(-1, self.in_features)[: self.out_features].float()

    def forward(self, x: Tensor) -> Tensor:
        # The kernel takes raw pointers, so nothing below this line would notice a wrong input.
        if x.dtype is not torch.float32 or x.shape[-1] != self.in_features or not x.is_cpu or x.requires_grad:
            raise TypeError(f"expected fp32 CPU rows of {self.in_features} with no gradient, got {x.dtype} {x.shape}")
        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], self.out_features))
        sizes = x.numel() // self.in_features, self.in_features, self.out_features
        pointers = x.data_ptr(), self._panels.data_ptr(), y.data_ptr()
        if self._kernel.call(*pointers, *sizes, self.is_bf16, torch.get_num_threads()):
            raise MemoryError
        return y if self.bias is None else y.add_(self.bias)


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
class LinearPath:
    """Which linear layers a model runs on, and why a faster kind is not used."""

    name: str
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name

    def pack(self, module: nn.Module) -> None:
        """Swaps every plain linear layer below `module`, in place."""
        if self.name == "stock":
            return
        for name, child in module.named_children():
            # Subclasses are left alone: they have a forward of their own.
            if type(child) in (nn.Linear, Conv1D):
                setattr(module, name, self._packed(child))
            else:
                self.pack(child)

    def _packed(self, layer: nn.Module) -> nn.Module:
        parameters = {name: value.detach() for name, value in layer.named_parameters()}
        weight = parameters["weight"].T if isinstance(layer, Conv1D) else parameters["weight"]
        kernel = load_native() if self.name == "native" else None
        if isinstance(kernel, NativeKernel):
            return PanelLinear(weight, parameters.get("bias"), kernel)
        return OneDnnLinear(weight, parameters.get("bias"))


def choose_linear_path(requested: str, device: torch.device, dtype: torch.dtype) -> LinearPath:
    require_choice("target.linear_kernel", requested, ["auto", "native", "onednn", "stock"])
    reason = None
    for name in ("native", "onednn") if requested == "auto" else (requested,):
        obstacle = _obstacle(name, device, dtype)
        if obstacle is None:
            return LinearPath(name, reason if requested in ("auto", "native") else "as requested")
        require(requested == "auto", f"target.linear_kernel={requested} cannot run: {obstacle}. Use auto.")
        reason = reason or obstacle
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

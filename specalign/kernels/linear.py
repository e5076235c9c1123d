"""Linear layers with packed weights, for inference on a CPU. Their reference is `F.linear`.

On a CPU, `nn.Linear` takes about three times as long for four tokens as for one, which cancels the gain of speculation.
"""

import ctypes
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specalign.kernels.arena import Arena
from specalign.kernels.int8 import rounded, to_int8
from specalign.kernels.native import NativeKernel, NativeUnavailable, load_native
from specalign.kernels.path import LINEAR_KERNELS, KernelPath
from specalign.utils.errors import require, require_choice

# The packed layout's NUM_SLABS and RUN_LINES, which c/linear.h explains. They must equal the values there.
_NUM_SLABS = 4
_RUN_LINES = 2

# The number of input rows for which oneDNN optimises its weight layout: about the size of a verified draft.
_ONEDNN_BATCH_SIZE = 4

# A smaller matrix takes only microseconds to read, so it is not rounded.
_MIN_ROUNDED_WEIGHTS = 1 << 16


class Matrix(ctypes.Structure):
    """Mirrors `Matrix` in c/linear.h."""

    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("in_features", ctypes.c_int64),
        ("out_features", ctypes.c_int64),
        ("weight_bytes", ctypes.c_int64),
    )


def address(tensor: Tensor | None) -> int | None:
    """Returns a tensor's data pointer, or None, which ctypes passes as a null pointer."""
    return None if tensor is None else tensor.data_ptr()


class PanelLinear(nn.Module):
    """A linear layer that runs the C kernel of c/linear.h, on weights packed into panels.

    The weights are stored in the narrowest dtype that holds them exactly: int8 (only with `int8=True`), bf16 or fp32.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, kernel: NativeKernel, arena: Arena | None = None, int8: bool = False
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.float().contiguous()
        self.kernel = kernel
        weight = weight.float().contiguous()
        num_threads = torch.get_num_threads()

        self._scales: Tensor | None = None
        if int8:
            values, scales = to_int8(weight)
            if torch.equal(values * scales, weight):
                weight = values.float()
                self._scales = scales

        if self._scales is not None:
            self.dtype = torch.int8
        elif kernel.library.fits_bf16(weight.data_ptr(), weight.numel(), num_threads):
            self.dtype = torch.bfloat16
        else:
            self.dtype = torch.float32

        arena = arena or Arena()
        self._panels = arena.empty(self._packed_shape(), self.dtype)
        self.matrix = Matrix(
            panels=address(self._panels),
            bias=address(self.bias),
            scales=address(self._scales),
            in_features=self.in_features,
            out_features=self.out_features,
            weight_bytes=self.dtype.itemsize,
        )
        kernel.library.pack(ctypes.byref(self.matrix), weight.data_ptr(), num_threads)

    def _packed_shape(self) -> tuple[int, ...]:
        """Returns [slabs, panels, stripes, lines of a run, 2, lanes]. In bf16 the last two axes are swapped."""
        lanes = self.kernel.lanes
        num_panels = math.ceil(self.out_features / (2 * lanes))
        num_stripes = math.ceil(self.in_features / (_NUM_SLABS * _RUN_LINES))
        line_shape = (lanes, 2) if self.dtype is torch.bfloat16 else (2, lanes)
        return (_NUM_SLABS, num_panels, num_stripes, _RUN_LINES, *line_shape)

    @functools.cached_property
    @torch.inference_mode(False)  # a model may read it while it decodes, and a trainer later
    def weight(self) -> Tensor:
        """The result of `unpack`, which is kept from its first use."""
        return self.unpack()

    def unpack(self) -> Tensor:
        """Returns a copy of the weight [outputs, inputs] in fp32."""
        panels = self._panels.transpose(4, 5) if self.dtype is torch.bfloat16 else self._panels
        # An output is (panel, half, lane), and an input is (stripe, slab, line).
        padded = panels.permute(1, 4, 5, 2, 0, 3).flatten(3).flatten(0, 2)
        weight = padded[: self.out_features, : self.in_features].float().contiguous()
        return weight if self._scales is None else weight * self._scales

    def forward(self, x: Tensor) -> Tensor:
        # The kernel takes raw pointers, so only this check can catch a wrong input.
        if x.dtype is not torch.float32 or x.shape[-1] != self.in_features or not x.is_cpu or x.requires_grad:
            raise TypeError(f"expected fp32 CPU rows of {self.in_features} with no gradient, got {x.dtype} {x.shape}")

        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], self.out_features))
        num_rows = x.numel() // self.in_features
        out_of_memory = self.kernel.library.linear(
            ctypes.byref(self.matrix), x.data_ptr(), y.data_ptr(), num_rows, torch.get_num_threads()
        )
        if out_of_memory:
            raise MemoryError
        return y


class OneDnnLinear(nn.Module):
    """A linear layer that runs oneDNN on fp32 weights reordered once, for machines that cannot build the C kernel."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ONEDNN_BATCH_SIZE)

    @functools.cached_property
    @torch.inference_mode(False)  # a model may read it while it decodes, and a trainer later
    def weight(self) -> Tensor:
        """The weight [outputs, inputs], unpacked on first use."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty((*x.shape[:-1], self.out_features))
        # The last three arguments ask for no fused activation.
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._packed, self.bias, "none", [], "")


@dataclass(frozen=True)
class LinearPath(KernelPath):
    """Names the kernel that runs a model's linear layers, and packs the layers for it."""

    takes_int8: bool = False  # store a weight as int8 where that is exact; only draft models ask for it
    rounds_to_int8: bool = False  # store the weights as int8 even where that changes them; only for drafters

    def pack(self, module: nn.Module, arena: Arena | None = None, never_rounded: Collection[str] = ()) -> None:
        """Replaces every plain linear layer inside `module` with a packed one, in place.

        `never_rounded` names the children of `module` to which `rounds_to_int8` does not apply.
        """
        if self.name == "stock":
            return

        arena = arena or Arena()
        for name, child in module.named_children():
            # A subclass is not replaced, since it may override `forward`. Nor is a layer that a quantiser has changed.
            is_plain = {name for name, _ in child.named_parameters()} - {"bias"} == {"weight"}
            if type(child) in (nn.Linear, Conv1D) and is_plain:
                path = replace(self, rounds_to_int8=False) if name in never_rounded else self
                setattr(module, name, path._pack_layer(child, arena))
            else:
                self.pack(child, arena)

    def _pack_layer(self, layer: nn.Module, arena: Arena) -> nn.Module:
        parameters = {name: value.detach() for name, value in layer.named_parameters()}
        # GPT-2's Conv1D is a linear layer whose weight is stored transposed.
        weight = parameters["weight"].T if isinstance(layer, Conv1D) else parameters["weight"]
        bias = parameters.get("bias")

        kernel = load_native() if self.name == "native" else None
        if isinstance(kernel, NativeKernel):
            if self.rounds_to_int8 and weight.numel() >= _MIN_ROUNDED_WEIGHTS:
                return PanelLinear(rounded(weight), bias, kernel, arena, int8=True)
            return PanelLinear(weight, bias, kernel, arena, int8=self.takes_int8)
        return OneDnnLinear(weight, bias)


def choose_linear_path(requested: str, device: torch.device, dtype: torch.dtype) -> LinearPath:
    """Resolves `target.linear_kernel`. "auto" takes the fastest kernel that can run; any other choice must run."""
    require_choice("target.linear_kernel", requested, LINEAR_KERNELS)
    if requested != "auto":
        reason = _unsupported_reason(requested, device, dtype)
        require(reason is None, f"target.linear_kernel={requested} cannot run: {reason}. Use auto.")
        return LinearPath(requested, None if requested == "native" else "as requested")

    why_not_native = _unsupported_reason("native", device, dtype)
    if why_not_native is None:
        return LinearPath("native")
    if _unsupported_reason("onednn", device, dtype) is None:
        return LinearPath("onednn", why_not_native)
    # On a GPU the stock layer is the fastest there is, so it needs no reason.
    return LinearPath("stock", why_not_native if device.type == "cpu" else None)


def _unsupported_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the named kernel cannot run on this device in this dtype, or None if it can."""
    if name == "stock":
        return None
    if device.type != "cpu" or dtype != torch.float32:
        return "packed weights need float32 arithmetic on a CPU"

    if name == "native":
        kernel = load_native()
        return kernel.reason if isinstance(kernel, NativeUnavailable) else None
    return None if hasattr(torch.ops.mkldnn, "_reorder_linear_weight") else "this PyTorch build has no oneDNN"

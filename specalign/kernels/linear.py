"""Linear layers with packed weights, for inference on a CPU. Their reference is `F.linear`.

On a CPU, `nn.Linear` takes about three times as long for four tokens as for one, which cancels the gain of speculation.
"""

import ctypes
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specalign.kernels.arena import Arena
from specalign.kernels.int8 import to_int8
from specalign.kernels.native import NativeKernel, NativeUnavailable, load_native
from specalign.kernels.path import LINEAR_KERNELS, KernelPath
from specalign.utils.errors import require, require_choice

# The packed layout's NUM_SLABS and RUN_LINES, which c/panels.h explains. They must equal the values there.
_NUM_SLABS = 4
_RUN_LINES = 2
# The order in which each dtype stores the axes of a run, which are [line, half, lane].
_RUN_AXES = {torch.float32: (0, 1, 2), torch.bfloat16: (0, 2, 1), torch.int8: (1, 2, 0)}

# The number of input rows for which oneDNN optimises its weight layout: about the size of a verified draft.
_ONEDNN_BATCH_SIZE = 4

# A smaller matrix takes only microseconds to read, so it is not rounded.
_MIN_ROUNDED_WEIGHTS = 1 << 16


class Matrix(ctypes.Structure):
    """Mirrors `Matrix` in c/panels.h."""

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
    With `may_round=True` they are always int8. A layer with int8 weights rounds its inputs to int16.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        kernel: NativeKernel,
        arena: Arena | None = None,
        int8: bool = False,
        may_round: bool = False,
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
                self._scales = scales
        if may_round and self._scales is None:
            values, self._scales = to_int8(weight, powers_of_two=False)

        if self._scales is not None:
            self.dtype = torch.int8
            weight = values.float()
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
        """Returns [slabs, panels, stripes], and then the axes of a run in their stored order."""
        lanes = self.kernel.lanes
        num_panels = math.ceil(self.out_features / (2 * lanes))
        num_stripes = math.ceil(self.in_features / (_NUM_SLABS * _RUN_LINES))
        run_shape = (_RUN_LINES, 2, lanes)
        return (_NUM_SLABS, num_panels, num_stripes, *(run_shape[axis] for axis in _RUN_AXES[self.dtype]))

    @functools.cached_property
    @torch.inference_mode(False)  # a model may read it while it decodes, and a trainer later
    def weight(self) -> Tensor:
        """The result of `unpack`, which is kept from its first use."""
        return self.unpack()

    def unpack(self) -> Tensor:
        """Returns a copy of the weight [outputs, inputs] in fp32."""
        panels = self._panels.movedim((3, 4, 5), [3 + axis for axis in _RUN_AXES[self.dtype]])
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

    def pack(self, module: nn.Module, arena: Arena | None = None, kept_in_bf16: Collection[str] = ()) -> None:
        """Replaces every plain linear layer inside `module` with a packed one, in place.

        `kept_in_bf16` names the children of `module` that `rounds_to_int8` rounds only to bf16.
        """
        if self.name == "stock":
            return

        arena = arena or Arena()
        for name, child in module.named_children():
            # A subclass is not replaced, since it may override `forward`. Nor is a layer that a quantiser has changed.
            is_plain = {name for name, _ in child.named_parameters()} - {"bias"} == {"weight"}
            if type(child) in (nn.Linear, Conv1D) and is_plain:
                setattr(module, name, self._pack_layer(child, arena, keeps_bf16=name in kept_in_bf16))
            else:
                self.pack(child, arena)

    def _pack_layer(self, layer: nn.Module, arena: Arena, keeps_bf16: bool) -> nn.Module:
        parameters = {name: value.detach() for name, value in layer.named_parameters()}
        # GPT-2's Conv1D is a linear layer whose weight is stored transposed.
        weight = parameters["weight"].T if isinstance(layer, Conv1D) else parameters["weight"]
        bias = parameters.get("bias")

        kernel = load_native() if self.name == "native" else None
        if isinstance(kernel, NativeKernel):
            may_round = self.rounds_to_int8 and weight.numel() >= _MIN_ROUNDED_WEIGHTS
            if may_round and keeps_bf16:
                return PanelLinear(weight.bfloat16(), bias, kernel, arena)
            return PanelLinear(weight, bias, kernel, arena, int8=self.takes_int8, may_round=may_round)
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

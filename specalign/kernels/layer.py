"""A whole decoder layer in one native call. Its reference is the transformers layer that it stands in for."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from specalign.kernels.linear import Matrix, PanelLinear, address

_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p


class _Layer(ctypes.Structure):
    _fields_ = (
        ("matrices", Matrix * 7),
        ("norms", _POINTER * 4),
        ("head_size", _INT),
        ("epsilon", ctypes.c_float),
        ("scale", ctypes.c_float),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        *(("batch_size", _INT), ("num_tokens", _INT)),
        *(("cos", _POINTER), ("sin", _POINTER), ("rotary_stride", _INT)),
        *(("mask", _POINTER), ("mask_stride", _INT), ("mask_is_float", _INT)),
        *(("keys", _POINTER), ("values", _POINTER), ("row_stride", _INT), ("head_stride", _INT), ("start", _INT)),
    )


class FusedLayer:
    """A token's output has the same bits whatever it is batched with, and in a tree as in a chain."""

    def __init__(
        self, linears: Sequence[PanelLinear], norms: Sequence[Tensor | None], head_size: int, epsilon: float
    ) -> None:
        """linears: q, k, v, o, gate, up, down. norms: before attention, before the feed-forward, of q, and of k.

        If q reads several times the width that o writes, each such part is normed alone, and the last is the residual.
        """
        self.head_size, self.num_key_heads = head_size, linears[1].out_features // head_size
        self._width, self._call = linears[0].in_features, linears[0].kernel.library.decoder_layer
        self._owners, self._output_width = (linears, norms), linears[3].out_features
        matrices = tuple(linear.matrix for linear in linears)
        self._layer = _Layer(matrices, tuple(map(address, norms)), head_size, epsilon, head_size**-0.5)

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, keys: Tensor, values: Tensor, end: int
    ) -> Tensor:
        """x [batch, tokens, width] -> the next states. Its keys and values go to the slots that end at `end`.

        cos and sin are [batch or 1, tokens, head size]. The mask [batch or 1, 1, tokens, end] is boolean or
        additive, and None is causal. keys and values are [batch, heads, capacity, head size].
        """
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        (batch_size, num_tokens, width), size, strides = x.shape, self.head_size, keys.stride()
        # The kernel takes raw pointers, so nothing below would notice a wrong input.
        is_sound = (
            x.dtype is cos.dtype is sin.dtype is keys.dtype is values.dtype is torch.float32
            and x.is_cpu and not x.requires_grad and width == self._width
            and cos.shape == sin.shape in ((1, num_tokens, size), (batch_size, num_tokens, size))
            and keys.shape == values.shape == (batch_size, self.num_key_heads, keys.shape[2], size)
            and num_tokens <= end <= keys.shape[2] and strides == values.stride() and strides[2:] == (size, 1)
        )  # fmt: skip
        masking: tuple[int | None, ...] = (None, 0, 0)
        if mask is not None:
            mask = mask.contiguous()
            is_sound &= mask.shape in ((1, 1, num_tokens, end), (batch_size, 1, num_tokens, end))
            is_sound &= mask.dtype in (torch.bool, torch.float32)
            masking = (mask.data_ptr(), _row_stride(mask), mask.dtype is torch.float32)
        if not is_sound:
            raise TypeError(f"the fused layer cannot read {x.dtype} {x.shape} with these rotations, mask and cache")
        rotary, cache = (cos.data_ptr(), sin.data_ptr(), _row_stride(cos)), (keys.data_ptr(), values.data_ptr())
        inputs = _Pass(batch_size, num_tokens, *rotary, *masking, *cache, *strides[:2], end - num_tokens)
        y = x.new_empty(batch_size, num_tokens, self._output_width)
        if self._call(
            ctypes.byref(self._layer), ctypes.byref(inputs), x.data_ptr(), y.data_ptr(), torch.get_num_threads()
        ):
            raise MemoryError
        return y


def _row_stride(tensor: Tensor) -> int:
    """0 where one row serves the whole batch."""
    return tensor.stride(0) if tensor.shape[0] > 1 else 0

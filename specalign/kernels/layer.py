"""Runs a whole decoder layer in one call to the C kernel. Its reference is the transformers layer that it replaces."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from specalign.kernels.linear import Matrix, PanelLinear, address


class _Layer(ctypes.Structure):
    """Mirrors `Layer` in c/layer.h."""

    _fields_ = (
        ("matrices", Matrix * 7),
        ("norms", ctypes.c_void_p * 4),
        ("head_size", ctypes.c_int64),
        ("epsilon", ctypes.c_float),
        ("attention_scale", ctypes.c_float),
    )


class _ForwardPass(ctypes.Structure):
    """Mirrors `ForwardPass` in c/layer.h. A field that is not set is zero, or a null pointer."""

    _fields_ = (
        ("batch_size", ctypes.c_int64),
        ("num_tokens", ctypes.c_int64),
        ("cos", ctypes.c_void_p),
        ("sin", ctypes.c_void_p),
        ("rotary_stride", ctypes.c_int64),
        ("mask", ctypes.c_void_p),
        ("mask_stride", ctypes.c_int64),
        ("mask_is_float", ctypes.c_int64),
        ("keys", ctypes.c_void_p),
        ("values", ctypes.c_void_p),
        ("batch_stride", ctypes.c_int64),
        ("head_stride", ctypes.c_int64),
        ("start", ctypes.c_int64),
    )


class FusedLayer:
    """A Llama-style decoder layer that runs in C.

    A token's output has the same bits whatever it is batched with, and whether it is in a tree or in a chain.
    """

    def __init__(
        self, linears: Sequence[PanelLinear], norms: Sequence[Tensor | None], head_size: int, epsilon: float
    ) -> None:
        """Builds the layer from its packed linear layers and its RMS norm weights.

        `linears` are q, k, v, o, gate, up and down. `norms` are those before attention, before the MLP, of the
        queries and of the keys; the last two may be None.

        The input may be several hidden states side by side, as in EAGLE-3. Each is then normalised separately, and the
        last one is the residual.
        """
        q_proj, k_proj, _, o_proj = linears[:4]
        self.head_size = head_size
        self.num_key_heads = k_proj.out_features // head_size
        self._input_width = q_proj.in_features
        self._output_width = o_proj.out_features
        self._decoder_layer = q_proj.kernel.library.decoder_layer

        self._layer = _Layer(
            matrices=tuple(linear.matrix for linear in linears),
            norms=tuple(address(norm) for norm in norms),
            head_size=head_size,
            epsilon=epsilon,
            attention_scale=head_size**-0.5,
        )
        # The struct holds only raw pointers, so these references keep its memory alive.
        self._linears = linears
        self._norms = norms

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, keys: Tensor, values: Tensor, end: int
    ) -> Tensor:
        """Returns the layer's output for x [batch, tokens, width], and writes x's keys and values to the KV cache.

        `keys` and `values` are the cache, [batch, key heads, capacity, head size]. The new tokens go to the slots that
        end at `end`. `cos` and `sin` are [batch or 1, tokens, head size]. `mask` [batch or 1, 1, tokens, end] is
        boolean or additive, and None means causal.
        """
        x = x.contiguous()
        cos = cos.contiguous()
        sin = sin.contiguous()
        batch_size, num_tokens, width = x.shape
        head_size = self.head_size
        cache_strides = keys.stride()

        # The kernel takes raw pointers, so only these checks can catch a wrong input.
        is_valid = (
            x.dtype is cos.dtype is sin.dtype is keys.dtype is values.dtype is torch.float32
            and x.is_cpu
            and not x.requires_grad
            and width == self._input_width
            and cos.shape == sin.shape in ((1, num_tokens, head_size), (batch_size, num_tokens, head_size))
            and keys.shape == values.shape == (batch_size, self.num_key_heads, keys.shape[2], head_size)
            and num_tokens <= end <= keys.shape[2]
            and cache_strides == values.stride()
            and cache_strides[2:] == (head_size, 1)
        )
        if mask is not None:
            is_valid &= mask.shape in ((1, 1, num_tokens, end), (batch_size, 1, num_tokens, end))
            is_valid &= mask.dtype in (torch.bool, torch.float32)
        if not is_valid:
            raise TypeError(f"the fused layer cannot read {x.dtype} {x.shape} with these rotations, mask and cache")

        forward_pass = _ForwardPass()
        forward_pass.batch_size = batch_size
        forward_pass.num_tokens = num_tokens
        forward_pass.cos = cos.data_ptr()
        forward_pass.sin = sin.data_ptr()
        forward_pass.rotary_stride = _batch_stride(cos)
        forward_pass.keys = keys.data_ptr()
        forward_pass.values = values.data_ptr()
        forward_pass.batch_stride = cache_strides[0]
        forward_pass.head_stride = cache_strides[1]
        forward_pass.start = end - num_tokens
        if mask is not None:
            mask = mask.contiguous()
            forward_pass.mask = mask.data_ptr()
            forward_pass.mask_stride = _batch_stride(mask)
            forward_pass.mask_is_float = mask.dtype is torch.float32

        y = x.new_empty(batch_size, num_tokens, self._output_width)
        out_of_memory = self._decoder_layer(
            ctypes.byref(self._layer), ctypes.byref(forward_pass), x.data_ptr(), y.data_ptr(), torch.get_num_threads()
        )
        if out_of_memory:
            raise MemoryError
        return y


def _batch_stride(tensor: Tensor) -> int:
    """Returns the stride between sequences, which is 0 if the tensor is broadcast over the batch."""
    return tensor.stride(0) if tensor.shape[0] > 1 else 0

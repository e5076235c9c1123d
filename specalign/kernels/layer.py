"""Runs whole decoder layers in one call to the C kernel. Its reference is the transformers layer that it replaces."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.kernels.attention_inputs import StepLayout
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
    """Mirrors `ForwardPass` in c/layer.h."""

    _fields_ = (
        ("batch_size", ctypes.c_int64),
        ("num_tokens", ctypes.c_int64),
        ("num_nodes", ctypes.c_int64),
        ("max_entries", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("slots", ctypes.c_void_p),
        ("lengths", ctypes.c_void_p),
        ("tree_mask", ctypes.c_void_p),
        ("cos", ctypes.c_void_p),
        ("sin", ctypes.c_void_p),
    )


class _LayerCall(ctypes.Structure):
    """Mirrors `LayerCall` in c/layer.h."""

    _fields_ = (
        ("layer", ctypes.c_void_p),
        ("keys", ctypes.c_void_p),
        ("values", ctypes.c_void_p),
        ("window", ctypes.c_int64),
    )


class LayerCache(NamedTuple):
    """Holds one layer's part of the KV cache, and says how much of it a token attends to."""

    keys: Tensor  # [slots, key heads, capacity, head size]
    values: Tensor
    window: int | None


class NativePass:
    """Holds what all the layers of one pass share, so that it is checked and converted for C only once."""

    def __init__(self, layout: StepLayout, cos: Tensor, sin: Tensor, num_slots: int, capacity: int) -> None:
        """`cos` and `sin` are RoPE's tables [..., head size], with a row for each token of the batch."""
        batch_size, num_tokens = layout.positions.shape
        slots = layout.slots.contiguous()
        lengths = layout.lengths.contiguous()
        tree_mask = None if layout.tree_mask is None else layout.tree_mask.contiguous()
        cos = cos.contiguous()
        sin = sin.contiguous()

        self.num_rows = batch_size * num_tokens
        self.head_size = cos.shape[-1]
        self.num_slots = num_slots
        self.capacity = capacity
        num_nodes = num_tokens if tree_mask is None else tree_mask.shape[2]

        # The kernel takes raw pointers, so only these checks can catch a wrong input.
        is_valid = (
            cos.dtype is sin.dtype is torch.float32
            and cos.numel() == sin.numel() == self.num_rows * self.head_size
            and slots.dtype is lengths.dtype is torch.long
            and slots.shape == lengths.shape == (batch_size,)
            and all(0 <= slot < num_slots for slot in slots.tolist())
            and all(0 <= length <= capacity - num_nodes for length in lengths.tolist())
        )
        if tree_mask is not None:
            is_valid &= tree_mask.dtype is torch.bool
            is_valid &= tree_mask.shape[:2] == (batch_size, num_tokens) and num_nodes >= num_tokens
        if not is_valid:
            raise TypeError("the fused layer cannot read this step and its rotations, or they do not fit the cache")

        self.struct = _ForwardPass(
            batch_size=batch_size,
            num_tokens=num_tokens,
            num_nodes=num_nodes,
            max_entries=max(lengths.tolist()) + num_nodes,
            capacity=capacity,
            slots=slots.data_ptr(),
            lengths=lengths.data_ptr(),
            tree_mask=address(tree_mask),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
        )
        # The struct holds only raw pointers, so these references keep its memory alive.
        self._tensors = (slots, lengths, tree_mask, cos, sin)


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
        self.input_width = q_proj.in_features
        self.output_width = o_proj.out_features
        self.library = q_proj.kernel.library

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

    def __call__(self, x: Tensor, native_pass: NativePass, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        """Runs this layer alone. See `LayerStack`."""
        return LayerStack([self], [LayerCache(keys, values, window)])(x, native_pass)

    def make_call(self, cache: LayerCache, num_slots: int, capacity: int) -> _LayerCall:
        """Checks that the cache has this size and fits this layer, and returns the pointers to both."""
        keys, values, window = cache
        is_valid = (
            keys.dtype is values.dtype is torch.float32
            and keys.shape == values.shape == (num_slots, self.num_key_heads, capacity, self.head_size)
            and keys.is_contiguous()
            and values.is_contiguous()
        )
        if not is_valid:
            raise TypeError("the fused layer cannot read this cache")
        return _LayerCall(ctypes.addressof(self._layer), keys.data_ptr(), values.data_ptr(), window or 0)


class LayerStack:
    """Holds consecutive layers and their caches, which are checked and converted for C once for all passes."""

    def __init__(self, layers: Sequence[FusedLayer], caches: Sequence[LayerCache]) -> None:
        first, *later = layers
        for layer in later:
            has_same_width = layer.input_width == layer.output_width == first.output_width
            if not has_same_width or layer.head_size != first.head_size:
                raise TypeError("the fused layers do not fit each other")

        self._first = first
        self._num_slots, _, self._capacity, _ = caches[0].keys.shape
        pairs = zip(layers, caches, strict=True)
        calls = [layer.make_call(cache, self._num_slots, self._capacity) for layer, cache in pairs]
        self._calls = (_LayerCall * len(calls))(*calls)
        # The calls hold only raw pointers, so these references keep their memory alive.
        self._owners = (tuple(layers), tuple(caches))

    def __call__(self, x: Tensor, native_pass: NativePass) -> Tensor:
        """Runs the layers on x [..., width], which has a row for each token of the pass. Returns the last output.

        Each layer writes the tokens' keys and values to its cache.
        """
        first = self._first
        x = x.contiguous()
        is_valid = (
            x.dtype is torch.float32
            and x.is_cpu
            and not x.requires_grad
            and x.shape[-1] == first.input_width
            and x.numel() == native_pass.num_rows * first.input_width
            and native_pass.head_size == first.head_size
            and native_pass.num_slots == self._num_slots
            and native_pass.capacity == self._capacity
        )
        if not is_valid:
            raise TypeError(f"the fused layers cannot read {x.dtype} {x.shape} with this step and this cache")

        y = x.new_empty((*x.shape[:-1], first.output_width))
        out_of_memory = first.library.decoder_layers(
            self._calls,
            len(self._calls),
            ctypes.byref(native_pass.struct),
            x.data_ptr(),
            y.data_ptr(),
            torch.get_num_threads(),
        )
        if out_of_memory:
            raise MemoryError
        return y

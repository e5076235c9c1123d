"""Computes the attention of a batch of sequences over a slot KV cache.

Each sequence owns one slot of the cache. A query sees its slot's prefix, and those of the step's entries that the tree
mask allows. A sliding window hides the older ones of both. One op thus serves prefill, plain decoding, drafting and the
verification of a tree. Lengths and masks stay on the device, so a CUDA graph can replay the op as they change.

This file is the PyTorch reference. attention_triton.py is the fused version for CUDA.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specalign.kernels.attention_inputs import Attention, AttentionOptions, StepLayout
from specalign.kernels.path import KernelPath, triton_unsupported_reason

# The dtypes that the Triton kernel takes, and how far its output may be from the reference's in `fused_agrees`.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def attention_reference(
    queries: Tensor, keys: Tensor, values: Tensor, layout: StepLayout, options: AttentionOptions
) -> Tensor:
    """Attends from `queries` [batch, queries, heads, key size], and returns [batch, queries, heads, value size].

    `keys` is [slots, KV heads, capacity, key size], and `values` is [slots, KV heads, capacity, value size]. They hold
    the step's entries already. Unfilled entries must be finite. A query that sees no entry gets zeros.
    """
    batch_size, num_queries, num_heads, key_size = queries.shape
    _, num_kv_heads, capacity, value_size = values.shape
    group_size = num_heads // num_kv_heads

    width = layout.bounded_width(capacity)
    keys = _read_slots(keys, layout, width)
    values = _read_slots(values, layout, width)
    bias = layout.attention_bias(width, options.window, group_size, queries.dtype)

    # The heads that share a KV head become more query rows, so that no key is repeated.
    rows = queries.transpose(1, 2).reshape(batch_size, num_kv_heads, group_size * num_queries, key_size)
    if options.soft_cap is None and options.sinks is None:
        output = scaled_dot_product_attention(rows, keys, values, attn_mask=bias, scale=options.scale)
    else:
        output = _eager_attention(rows, keys, values, bias, options)

    output = output.unflatten(2, (group_size, num_queries)).permute(0, 3, 1, 2, 4)
    return output.contiguous().view(batch_size, num_queries, num_heads, value_size)


def _read_slots(cache: Tensor, layout: StepLayout, width: int) -> Tensor:
    """Returns the first `width` entries of each sequence's slot, as [batch, KV heads, width, size]."""
    cache = cache[:, :, :width]
    if layout.first_slot is None:
        return cache.index_select(0, layout.slots)
    return cache.narrow(0, layout.first_slot, len(layout.slots))


def _eager_attention(rows: Tensor, keys: Tensor, values: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    """Computes attention with a soft cap or sinks, which SDPA lacks. `rows` is [batch, KV heads, rows, key size]."""
    scores = (rows * options.scale) @ keys.transpose(2, 3)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if options.soft_cap is not None:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    scores = scores + bias

    # Without sinks, the extra logit is so low that it matters only to a query that sees no entry.
    batch_size, num_kv_heads, num_rows, _ = scores.shape
    if options.sinks is None:
        sinks = scores.new_full((), torch.finfo(scores.dtype).min)
    else:
        num_queries = num_kv_heads * num_rows // len(options.sinks)
        sinks = options.sinks.to(scores.dtype)[:, None].expand(-1, num_queries).reshape(num_kv_heads, num_rows, 1)

    scores = torch.cat([scores, sinks.expand(batch_size, num_kv_heads, num_rows, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :-1]
    return weights.to(values.dtype) @ values


@functools.cache
def choose_attention(
    device: torch.device, dtype: torch.dtype, head_size: int, group_size: int
) -> tuple[Attention, KernelPath]:
    """Returns the fastest version of the op that works on this device for such heads, and its name."""
    if device.type != "cuda":
        return attention_reference, KernelPath("pytorch", "the fused kernel needs CUDA")
    if dtype not in _TOLERANCES:
        return attention_reference, KernelPath("pytorch", f"the fused kernel does not take {dtype}")
    if unsupported_reason := triton_unsupported_reason(lambda: fused_agrees(device, dtype, head_size, group_size)):
        return attention_reference, KernelPath("pytorch", unsupported_reason)

    from specalign.kernels.attention_triton import attention_fused

    return attention_fused, KernelPath("triton")


def fused_agrees(device: torch.device, dtype: torch.dtype, head_size: int, group_size: int) -> bool:
    """Returns whether the Triton kernels match the reference on random trees and causal chunks, split and unsplit."""
    from specalign.kernels.attention_triton import attention_fused

    generator = torch.Generator().manual_seed(0)
    num_kv_heads = 2
    num_heads = num_kv_heads * group_size
    slots = torch.tensor([2, 0, 3], device=device)
    lengths = torch.tensor([0, 37, 250], device=device)
    keys, values = torch.randn(2, 4, num_kv_heads, 320, head_size, generator=generator).to(device, dtype)
    sinks = torch.randn(num_heads, generator=generator).to(device, dtype)

    # The root has two children, and the second of them has one.
    tree_mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool, device=device)
    tree = StepLayout(slots, lengths, lengths[:, None] + tree_mask.sum(-1) - 1, tree_mask.repeat(len(slots), 1, 1))
    # The chunk is long enough for the kernel's largest block of rows, which needs the most shared memory.
    chunk = StepLayout(slots, lengths, lengths[:, None] + torch.arange(65, device=device), tree_mask=None)
    plain_step = StepLayout(slots, lengths, lengths[:, None], tree_mask=None)

    plain = AttentionOptions(scale=head_size**-0.5)
    every_option = replace(plain, window=20, soft_cap=2.0, sinks=sinks)
    cases = [
        (plain_step, plain, 4),
        (tree, plain, 3),
        (tree, every_option, 1),
        (chunk, plain, 1),
        (chunk, every_option, 2),
    ]

    for layout, options, num_splits in cases:
        queries = torch.randn(*layout.positions.shape, num_heads, head_size, generator=generator).to(device, dtype)
        actual = attention_fused(queries, keys, values, layout, options, num_splits=num_splits)
        # In float64, the reference does not depend on whether PyTorch may use TF32.
        expected = attention_reference(queries.double(), keys.double(), values.double(), layout, options)
        if not torch.allclose(actual.double(), expected, rtol=0, atol=_TOLERANCES[dtype]):
            return False
    return True

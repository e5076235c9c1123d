"""Computes attention over a slot KV cache in Triton. attention.py explains the rules, and holds the reference.

A **row** is one query of one head. The rows of the heads that share a KV head are multiplied with its keys together.
There are up to two launches, whose grids depend only on shapes, so that a CUDA graph can replay them:

1. `attention_kernel` runs flash attention's online softmax for one block of rows. It reads the sequence's length on the
   device, and visits only the entries that those rows may see. If there are too few blocks of rows to fill the GPU,
   those entries are divided between several programs (split-KV, as in flash decoding).
2. If so, `merge_kernel` combines the splits' outputs, weighted by their softmax denominators.

Scores are kept in base 2, because the hardware's exponential is `exp2`. The kernels are compiled for each combination
of these constants, and of the model's sizes:

- IS_CAUSAL: there is no tree mask.
- HAS_WINDOW, HAS_SOFT_CAP and HAS_SINKS: that option is set.
- IS_SPLIT: there are several splits.
- BLOCK_ROWS and BLOCK_ENTRIES: the sides of one block of scores.
- BOUNDARY_ENTRIES: the same for a **boundary block**, whose entries need the causal or tree mask.
- PADDED_KEY_SIZE and PADDED_VALUE_SIZE: the head sizes, rounded up to a power of two that `tl.dot` takes.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specalign.kernels.attention_inputs import AttentionOptions, StepLayout

MAX_SPLITS = 32
# About two programs for each multiprocessor of an A100 or H100.
_TARGET_NUM_PROGRAMS = 256
# A split of fewer entries saves less time than its merge costs.
_MIN_SPLIT_ENTRIES = 128
# The shortest side of a matrix that `tl.dot` takes.
_MIN_DOT_SIZE = 16

_LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum before any score. It is finite, so that a row that sees no entry gives zeros, and not NaN.
_LOWEST_SCORE = tl.constexpr(-1e30)


@dataclass(frozen=True)
class LaunchConfig:
    """Holds the block sizes and compiler options of one launch of `attention_kernel`."""

    block_rows: int
    block_entries: int
    num_warps: int
    num_stages: int

    @property
    def boundary_entries(self) -> int:
        """The width of a boundary block. With many rows it is narrow, or the tree mask would spill registers."""
        return self.block_entries if self.block_rows == _MIN_DOT_SIZE else _MIN_DOT_SIZE


def padded_head_size(head_size: int) -> int:
    """Rounds a head size up to one that `tl.arange` and `tl.dot` take."""
    return max(_MIN_DOT_SIZE, 1 << (head_size - 1).bit_length())


def choose_launch_config(num_rows: int, head_size: int, dtype: torch.dtype) -> LaunchConfig:
    """Chooses blocks that fit in 99 KB of shared memory, which is all that sm_86 and sm_89 allow a program.

    `num_rows` counts the rows of one KV head of one sequence. Few block sizes are used, because each is compiled.
    """
    head_bytes = padded_head_size(head_size) * dtype.itemsize
    has_few_rows = num_rows <= _MIN_DOT_SIZE

    # Exact fp32 products do not use tensor cores, and their operands take many registers.
    if dtype == torch.float32 or head_bytes > 512:
        block_entries = 32 if head_bytes <= 512 else 16
        return LaunchConfig(block_rows=16, block_entries=block_entries, num_warps=8, num_stages=2)
    if head_bytes > 256:
        if has_few_rows:
            return LaunchConfig(block_rows=16, block_entries=32, num_warps=4, num_stages=3)
        return LaunchConfig(block_rows=64, block_entries=32, num_warps=8, num_stages=2)

    if has_few_rows:
        return LaunchConfig(block_rows=16, block_entries=64, num_warps=4, num_stages=3)
    if num_rows <= 64:
        return LaunchConfig(block_rows=64, block_entries=64, num_warps=4, num_stages=3)
    return LaunchConfig(block_rows=128, block_entries=64, num_warps=8, num_stages=2)


@triton.jit
def _load_entries(
    head, start, end,
    ENTRY_STRIDE: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr, IS_BOUNDARY: tl.constexpr,
):  # fmt: skip
    """Loads a block of one head's keys or values from `start` on. In a boundary block, it reads nothing from `end`."""
    offsets = tl.arange(0, BLOCK_ENTRIES)[:, None]
    channels = tl.arange(0, PADDED_SIZE)[None, :]
    mask = channels < SIZE
    if IS_BOUNDARY:
        mask = mask & (start + offsets < end)

    block = head + tl.cast(start, tl.int64) * ENTRY_STRIDE
    return tl.load(block + (offsets * ENTRY_STRIDE + channels), mask=mask, other=0.0)


@triton.jit
def _tanh(x):
    """Computes tanh from an exponential that cannot overflow."""
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def _attend(
    weighted_sums, maxima, denominators, row_queries, head_keys, head_values, start, end,
    length, query_ids, window_starts, tree_mask, tree_query_stride, scale, window, soft_cap,
    KEY_ENTRY_STRIDE: tl.constexpr, KEY_SIZE: tl.constexpr, PADDED_KEY_SIZE: tl.constexpr,
    VALUE_ENTRY_STRIDE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED_VALUE_SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr, HAS_WINDOW: tl.constexpr, HAS_SOFT_CAP: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr, IS_BOUNDARY: tl.constexpr,
):  # fmt: skip
    """Adds the entries from `start` to `end` to the online softmax's three running values, and returns those.

    Unless IS_BOUNDARY is set, the entries must be whole blocks, which only a window may hide from any row.
    """
    for block_start in range(start, end, BLOCK_ENTRIES):
        keys = _load_entries(
            head_keys, block_start, end, KEY_ENTRY_STRIDE, KEY_SIZE, PADDED_KEY_SIZE, BLOCK_ENTRIES, IS_BOUNDARY
        )
        # The precision matters only to fp32, which would otherwise be rounded to TF32.
        scores = tl.dot(row_queries, tl.trans(keys), input_precision="ieee")
        if HAS_SOFT_CAP:
            scores = _tanh(scores * (scale / soft_cap)) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E

        entries = block_start + tl.arange(0, BLOCK_ENTRIES)[None, :]
        step_entries = entries - length  # negative in the prefix
        if IS_BOUNDARY:
            if IS_CAUSAL:
                is_visible = step_entries <= query_ids[:, None]
            else:
                is_in_tree = (step_entries >= 0) & (entries < end)
                tree_offsets = query_ids[:, None] * tree_query_stride + step_entries
                is_visible = tl.load(tree_mask + tree_offsets, mask=is_in_tree, other=1) != 0
            scores = tl.where(is_visible & (entries < end), scores, -float("inf"))
        if HAS_WINDOW:
            # A tree mask has been trimmed to the window already.
            is_too_old = (step_entries < 0) & (entries < window_starts[:, None])
            if IS_CAUSAL:
                is_too_old |= (step_entries >= 0) & (step_entries <= query_ids[:, None] - window)
            scores = tl.where(is_too_old, -float("inf"), scores)

        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maxima[:, None])
        rescale = tl.exp2(maxima - new_maxima)
        denominators = denominators * rescale + tl.sum(weights, 1)
        maxima = new_maxima

        values = _load_entries(
            head_values, block_start, end, VALUE_ENTRY_STRIDE, VALUE_SIZE, PADDED_VALUE_SIZE, BLOCK_ENTRIES, IS_BOUNDARY
        )
        weighted_sums *= rescale[:, None]
        weighted_sums = tl.dot(weights.to(values.dtype), values, weighted_sums, input_precision="ieee")
    return weighted_sums, maxima, denominators


# Triton would compile again whenever one of these changes its divisibility by 16, or becomes 1. The strides of the
# queries and the cache are not listed: wide loads need their divisibility, which the usual head sizes guarantee.
@triton.jit(
    do_not_specialize=[
        "slots", "lengths", "positions", "tree_mask", "sinks",
        "position_batch_stride", "position_query_stride", "tree_batch_stride", "tree_query_stride",
        "num_queries", "num_step_entries", "capacity", "num_splits", "window",
    ]
)  # fmt: skip
def attention_kernel(
    queries, keys, values, slots, lengths, positions, tree_mask, sinks, output, log_denominators,
    query_batch_stride, query_stride, query_head_stride,
    key_slot_stride, key_head_stride, value_slot_stride, value_head_stride,
    position_batch_stride, position_query_stride, tree_batch_stride, tree_query_stride,
    num_queries, num_step_entries, capacity, num_splits, scale, window, soft_cap,
    KEY_ENTRY_STRIDE: tl.constexpr, KEY_SIZE: tl.constexpr, PADDED_KEY_SIZE: tl.constexpr,
    VALUE_ENTRY_STRIDE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED_VALUE_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr, IS_CAUSAL: tl.constexpr, IS_SPLIT: tl.constexpr,
    HAS_WINDOW: tl.constexpr, HAS_SOFT_CAP: tl.constexpr, HAS_SINKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_ENTRIES: tl.constexpr, BOUNDARY_ENTRIES: tl.constexpr,
):  # fmt: skip
    """Fills `output` [batch, queries, heads, splits, value size], and if split, `log_denominators` for the merge.

    One program handles one split of the entries, for one block of the rows of one KV head of one sequence.
    """
    row_block = tl.program_id(0) // num_splits
    split = tl.program_id(0) % num_splits
    kv_head = tl.program_id(1).to(tl.int64)
    sequence = tl.program_id(2).to(tl.int64)
    slot = tl.load(slots + sequence).to(tl.int64)
    length = tl.load(lengths + sequence).to(tl.int32)

    # Rows are ordered by query, and then by head. Spare rows repeat the last query, so only their stores need a mask.
    rows = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    query_ids = tl.minimum(rows // GROUP_SIZE, num_queries - 1)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    first_query = row_block * BLOCK_ROWS // GROUP_SIZE
    last_query = tl.minimum(((row_block + 1) * BLOCK_ROWS - 1) // GROUP_SIZE, num_queries - 1)

    key_channels = tl.arange(0, PADDED_KEY_SIZE)[None, :]
    query_offsets = sequence * query_batch_stride + query_ids.to(tl.int64) * query_stride + heads * query_head_stride
    row_queries = tl.load(queries + query_offsets[:, None] + key_channels, mask=key_channels < KEY_SIZE, other=0.0)
    head_keys = keys + slot * key_slot_stride + kv_head * key_head_stride
    head_values = values + slot * value_slot_stride + kv_head * value_head_stride
    tree_mask += sequence * tree_batch_stride

    # These rows see only entries from `start` to `end`. Before `shared_end`, only a window can hide one.
    if IS_CAUSAL:
        shared_end = length + first_query + 1
        end = tl.minimum(length + last_query + 1, capacity)
    else:
        shared_end = length
        end = tl.minimum(length + num_step_entries, capacity)

    start = tl.full((), 0, tl.int32)
    window_starts = tl.zeros((BLOCK_ROWS,), tl.int32)
    if HAS_WINDOW:
        row_positions = tl.load(positions + sequence * position_batch_stride + query_ids * position_query_stride)
        window_starts = tl.maximum(row_positions.to(tl.int32) - window + 1, 0)
        start = tl.minimum(tl.min(window_starts, 0), length)
        if IS_CAUSAL:
            start += tl.where(start == length, tl.maximum(first_query - window + 1, 0), 0)

    # Every split takes the same number of blocks. The last ones may be left with none.
    if IS_SPLIT:
        split_size = tl.cdiv(tl.maximum(end - start, 0), num_splits * BLOCK_ENTRIES) * BLOCK_ENTRIES
        start += split * split_size
        end = tl.minimum(start + split_size, end)
    num_interior_blocks = tl.maximum(tl.minimum(shared_end, end) - start, 0) // BLOCK_ENTRIES
    boundary_start = start + num_interior_blocks * BLOCK_ENTRIES

    weighted_sums = tl.zeros((BLOCK_ROWS, PADDED_VALUE_SIZE), tl.float32)
    maxima = tl.full((BLOCK_ROWS,), _LOWEST_SCORE, tl.float32)
    denominators = tl.zeros((BLOCK_ROWS,), tl.float32)
    if HAS_SINKS:
        # The first split begins as if it had seen an entry with the sink's score, and a value of zero.
        sink_scores = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        maxima = tl.where(split == 0, tl.maximum(sink_scores, maxima), maxima)
        denominators = tl.where(split == 0, denominators + 1.0, denominators)

    weighted_sums, maxima, denominators = _attend(
        weighted_sums, maxima, denominators, row_queries, head_keys, head_values, start, boundary_start,
        length, query_ids, window_starts, tree_mask, tree_query_stride, scale, window, soft_cap,
        KEY_ENTRY_STRIDE, KEY_SIZE, PADDED_KEY_SIZE, VALUE_ENTRY_STRIDE, VALUE_SIZE, PADDED_VALUE_SIZE,
        IS_CAUSAL, HAS_WINDOW, HAS_SOFT_CAP, BLOCK_ENTRIES, IS_BOUNDARY=False,
    )  # fmt: skip
    weighted_sums, maxima, denominators = _attend(
        weighted_sums, maxima, denominators, row_queries, head_keys, head_values, boundary_start, end,
        length, query_ids, window_starts, tree_mask, tree_query_stride, scale, window, soft_cap,
        KEY_ENTRY_STRIDE, KEY_SIZE, PADDED_KEY_SIZE, VALUE_ENTRY_STRIDE, VALUE_SIZE, PADDED_VALUE_SIZE,
        IS_CAUSAL, HAS_WINDOW, HAS_SOFT_CAP, BOUNDARY_ENTRIES, IS_BOUNDARY=True,
    )  # fmt: skip

    denominators = tl.where(denominators == 0, 1.0, denominators)
    row_outputs = (weighted_sums / denominators[:, None]).to(output.dtype.element_ty)

    num_heads = tl.num_programs(1) * GROUP_SIZE
    output_rows = ((sequence * num_queries + query_ids) * num_heads + heads) * num_splits + split
    value_channels = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    is_real_row = rows < num_queries * GROUP_SIZE
    output_mask = is_real_row[:, None] & (value_channels < VALUE_SIZE)
    tl.store(output + output_rows[:, None] * VALUE_SIZE + value_channels, row_outputs, mask=output_mask)
    if IS_SPLIT:
        tl.store(log_denominators + output_rows, maxima + tl.log2(denominators), mask=is_real_row)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    split_outputs, log_denominators, output, num_splits,
    VALUE_SIZE: tl.constexpr, PADDED_VALUE_SIZE: tl.constexpr, PADDED_SPLITS: tl.constexpr,
):  # fmt: skip
    """Fills `output`. One program averages the splits of one row, weighted by their softmax denominators."""
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, PADDED_SPLITS)
    channels = tl.arange(0, PADDED_VALUE_SIZE)
    split_rows = row * num_splits + splits

    log_weights = tl.load(log_denominators + split_rows, mask=splits < num_splits, other=-float("inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    mask = (splits < num_splits)[:, None] & (channels < VALUE_SIZE)[None, :]
    parts = tl.load(split_outputs + split_rows[:, None] * VALUE_SIZE + channels[None, :], mask=mask, other=0.0)

    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * VALUE_SIZE + channels, merged.to(output.dtype.element_ty), mask=channels < VALUE_SIZE)


def attention_fused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: StepLayout,
    options: AttentionOptions,
    num_splits: int | None = None,
) -> Tensor:
    """Computes what `attention_reference` does, without reading a slot's unfilled entries or the layout's hints.

    `num_splits`, at most MAX_SPLITS, overrides the number of splits that the shapes suggest.
    """
    queries = _with_dense_rows(queries)
    keys = _with_dense_rows(keys)
    values = _with_dense_rows(values)
    batch_size, num_queries, num_heads, key_size = queries.shape
    _, num_kv_heads, capacity, value_size = values.shape
    group_size = num_heads // num_kv_heads

    num_rows = num_queries * group_size
    config = choose_launch_config(num_rows, max(key_size, value_size), queries.dtype)
    num_row_blocks = math.ceil(num_rows / config.block_rows)
    if num_splits is None:
        num_splits = _choose_num_splits(batch_size * num_kv_heads * num_row_blocks, options.window)

    # A kernel never uses an argument that its flags turn off, but it needs some pointer in that place.
    output = queries.new_empty((batch_size, num_queries, num_heads, value_size))
    split_outputs = output
    log_denominators = output
    if num_splits > 1:
        split_outputs = queries.new_empty((*output.shape[:3], num_splits, value_size), dtype=torch.float32)
        log_denominators = queries.new_empty((*output.shape[:3], num_splits), dtype=torch.float32)
    sinks = queries if options.sinks is None else options.sinks.contiguous()
    windowed_mask = layout.windowed_tree_mask(options.window)
    tree_mask = queries if windowed_mask is None else _with_dense_rows(windowed_mask)

    with torch.cuda.device_of(queries):
        attention_kernel[num_row_blocks * num_splits, num_kv_heads, batch_size](
            queries, keys, values, layout.slots.contiguous(), layout.lengths.contiguous(), layout.positions,
            tree_mask, sinks, split_outputs, log_denominators,
            *queries.stride()[:3], *keys.stride()[:2], *values.stride()[:2],
            *layout.positions.stride(), *tree_mask.stride()[:2],
            num_queries, layout.num_step_entries, capacity, num_splits,
            scale=float(options.scale), window=options.window or 0, soft_cap=float(options.soft_cap or 0),
            KEY_ENTRY_STRIDE=keys.stride(2), KEY_SIZE=key_size, PADDED_KEY_SIZE=padded_head_size(key_size),
            VALUE_ENTRY_STRIDE=values.stride(2), VALUE_SIZE=value_size, PADDED_VALUE_SIZE=padded_head_size(value_size),
            GROUP_SIZE=group_size, IS_CAUSAL=windowed_mask is None, IS_SPLIT=num_splits > 1,
            HAS_WINDOW=options.window is not None, HAS_SOFT_CAP=options.soft_cap is not None,
            HAS_SINKS=options.sinks is not None, BLOCK_ROWS=config.block_rows, BLOCK_ENTRIES=config.block_entries,
            BOUNDARY_ENTRIES=config.boundary_entries, num_warps=config.num_warps, num_stages=config.num_stages,
        )  # fmt: skip
        if num_splits > 1:
            merge_kernel[(batch_size * num_queries * num_heads,)](
                split_outputs, log_denominators, output, num_splits,
                VALUE_SIZE=value_size, PADDED_VALUE_SIZE=padded_head_size(value_size), PADDED_SPLITS=MAX_SPLITS,
            )  # fmt: skip
    return output


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor with a last stride of 1. It copies only a tensor that has another."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _choose_num_splits(num_programs: int, window: int | None) -> int:
    """Returns how many splits fill the GPU, if there would be `num_programs` without splitting.

    The splits decide the rounding, so they must not depend on the cache's capacity, which earlier calls have set.
    """
    num_splits = min(_TARGET_NUM_PROGRAMS // num_programs, MAX_SPLITS)
    if window is not None:
        num_splits = min(num_splits, window // _MIN_SPLIT_ENTRIES)
    return max(num_splits, 1)

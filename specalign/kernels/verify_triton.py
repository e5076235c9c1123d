"""Fused verification in Triton; verify.py holds the rule and the reference.

The vocabulary is cut into blocks. One launch reduces every block of every node to a maximum and a mass, and for a
sampled chain a second does so for the residual. A last, single program walks the tree: at each node it finds the
block that its draw falls in, and reads that block alone. Only [nodes, blocks] values are ever written.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import torch
import triton
import triton.language as tl
from torch import Tensor

from specalign.kernels.verify import VerifyInputs


@triton.jit
def _load_block(row, block, vocab, floor, BLOCK: tl.constexpr):
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, mask=ids < vocab, other=-float("inf")).to(tl.float32)
    return tl.where(logits < floor, -float("inf"), logits)


@triton.jit
def _load_floor(floors, node, TRUNCATED: tl.constexpr):
    floor = tl.full((), -float("inf"), tl.float32)
    if TRUNCATED:
        floor = tl.load(floors + node).to(tl.float32)
    return floor


@triton.jit
def _reduce_block(logits, peaks, masses, slot, inverse_temperature):
    peak = tl.max(logits, 0)
    finite_peak = tl.where(peak == -float("inf"), 0.0, peak)
    tl.store(peaks + slot, peak)
    tl.store(masses + slot, tl.sum(tl.exp((logits - finite_peak) * inverse_temperature), 0))


@triton.jit
def _load_row_stats(peaks, masses, row, num_blocks, inverse_temperature, BLOCKS: tl.constexpr):
    """A row's largest logit, its softmax denominator, and the probability in each block."""
    blocks = tl.arange(0, BLOCKS)
    block_peaks = tl.load(peaks + row * num_blocks + blocks, mask=blocks < num_blocks, other=-float("inf"))
    block_masses = tl.load(masses + row * num_blocks + blocks, mask=blocks < num_blocks, other=0.0)
    peak = tl.max(block_peaks, 0)
    block_masses *= tl.exp((block_peaks - peak) * inverse_temperature)
    total = tl.sum(block_masses, 0)
    return peak, total, block_masses / total


@triton.jit
def _probability(logits, peak, total, inverse_temperature):
    return tl.exp((logits - peak) * inverse_temperature) / total


@triton.jit
def _invert(weights, point, SIZE: tl.constexpr):
    """The entry where the running sum passes `point`, and how far into that entry it lies."""
    index = tl.arange(0, SIZE)
    passed = (tl.cumsum(weights, 0) > point) & (weights > 0)
    # Rounding can leave the point beyond the total; the last entry with any weight takes it.
    chosen = tl.minimum(tl.min(tl.where(passed, index, SIZE), 0), tl.max(tl.where(weights > 0, index, 0), 0))
    return chosen, point - tl.sum(tl.where(index < chosen, weights, 0.0), 0)


@triton.jit
def block_stats_kernel(
    logits, draft_logits, floors, peaks, masses, num_nodes, vocab, inverse_temperature,
    TRUNCATED: tl.constexpr, RATIO_TEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    node, block, num_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = node.to(tl.int64) * vocab
    p = _load_block(logits + row, block, vocab, _load_floor(floors, node, TRUNCATED), BLOCK)
    _reduce_block(p, peaks, masses, node * num_blocks + block, inverse_temperature)
    if RATIO_TEST:  # noqa: SIM102 (the outer test is resolved when compiling)
        if node < num_nodes - 1:
            q = _load_block(draft_logits + row, block, vocab, -float("inf"), BLOCK)
            _reduce_block(q, peaks, masses, (num_nodes + node) * num_blocks + block, inverse_temperature)


@triton.jit
def _drafted_chances(
    logits, draft_logits, floors, tokens, peaks, masses, node, num_nodes, vocab, num_blocks, inverse_temperature,
    TRUNCATED: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """p and q of the token that was drafted after `node`."""
    place = node.to(tl.int64) * vocab + tl.load(tokens + node + 1)
    p_peak, p_total, _p = _load_row_stats(peaks, masses, node, num_blocks, inverse_temperature, BLOCKS)
    q_peak, q_total, _q = _load_row_stats(peaks, masses, num_nodes + node, num_blocks, inverse_temperature, BLOCKS)
    p_logit, q_logit = tl.load(logits + place).to(tl.float32), tl.load(draft_logits + place).to(tl.float32)
    p_logit = tl.where(p_logit < _load_floor(floors, node, TRUNCATED), -float("inf"), p_logit)
    p = _probability(p_logit, p_peak, p_total, inverse_temperature)
    return p, _probability(q_logit, q_peak, q_total, inverse_temperature)


@triton.jit
def residual_kernel(
    logits, draft_logits, floors, tokens, peaks, masses, residuals, num_nodes, vocab, inverse_temperature,
    TRUNCATED: tl.constexpr, BLOCKWISE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    node, block, num_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    weight, earlier = tl.full((), 1.0, tl.float32), tl.full((), 0, tl.int32)
    if BLOCKWISE:
        while earlier < node:
            own_p, own_q = _drafted_chances(
                logits, draft_logits, floors, tokens, peaks, masses, earlier, num_nodes, vocab, num_blocks,
                inverse_temperature, TRUNCATED, BLOCKS,
            )  # fmt: skip
            weight = tl.minimum(weight * (own_p / own_q), 1.0)
            earlier += 1
    row = node.to(tl.int64) * vocab
    p_peak, p_total, _ = _load_row_stats(peaks, masses, node, num_blocks, inverse_temperature, BLOCKS)
    q_peak, q_total, _ = _load_row_stats(peaks, masses, num_nodes + node, num_blocks, inverse_temperature, BLOCKS)
    p = _load_block(logits + row, block, vocab, _load_floor(floors, node, TRUNCATED), BLOCK)
    q = _load_block(draft_logits + row, block, vocab, -float("inf"), BLOCK)
    excess = weight * _probability(p, p_peak, p_total, inverse_temperature)
    excess -= _probability(q, q_peak, q_total, inverse_temperature)
    tl.store(residuals + node * num_blocks + block, tl.sum(tl.maximum(excess, 0.0), 0))


@triton.jit
def _pick_greedy(row, peaks, node, vocab, num_blocks, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    blocks = tl.arange(0, BLOCKS)
    block = tl.argmax(tl.load(peaks + node * num_blocks + blocks, mask=blocks < num_blocks, other=-float("inf")), 0)
    return block * BLOCK + tl.argmax(_load_block(row, block, vocab, -float("inf"), BLOCK), 0)


@triton.jit
def _judge_chain(
    logits, draft_logits, floors, tokens, uniforms, peaks, masses, residuals, num_nodes, vocab, num_blocks,
    inverse_temperature, TRUNCATED: tl.constexpr, BLOCKWISE: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """How many tokens of a sampled chain are kept, and the weight of that prefix."""
    node, num_kept = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    weight, kept_weight = tl.full((), 1.0, tl.float32), tl.full((), 1.0, tl.float32)
    blocks = tl.arange(0, BLOCKS)
    while node < num_nodes - 1:
        p, q = _drafted_chances(
            logits, draft_logits, floors, tokens, peaks, masses, node, num_nodes, vocab, num_blocks,
            inverse_temperature, TRUNCATED, BLOCKS,
        )  # fmt: skip
        test = tl.load(uniforms + 2 * node)
        if BLOCKWISE:
            weight = tl.minimum(weight * (p / q), 1.0)
            is_last = node == num_nodes - 2
            excess = tl.load(residuals + (node + 1) * num_blocks + blocks, mask=blocks < num_blocks, other=0.0)
            mass = tl.where(is_last, weight, tl.sum(excess, 0))
            passed = test * (mass + (1 - weight)) < mass
        else:
            passed = (test * q < p) & (num_kept == node)
        node += 1
        num_kept, kept_weight = tl.where(passed, node, num_kept), tl.where(passed, weight, kept_weight)
    return num_kept, kept_weight


@triton.jit
def _pick_sampled(
    logits, draft_logits, tokens, uniforms, peaks, masses, residuals, floor, node, num_kept, weight, num_nodes, vocab,
    num_blocks, inverse_temperature, RATIO_TEST: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = node.to(tl.int64) * vocab
    uniform = tl.load(uniforms + 2 * node + 1)
    p_peak, p_total, p_blocks = _load_row_stats(peaks, masses, node, num_blocks, inverse_temperature, BLOCKS)
    block, point = _invert(p_blocks, uniform * tl.sum(p_blocks, 0), BLOCKS)
    p = _probability(_load_block(logits + row, block, vocab, floor, BLOCK), p_peak, p_total, inverse_temperature)
    offset, _ = _invert(p, point, BLOCK)
    pick = block * BLOCK + offset
    if RATIO_TEST:  # noqa: SIM102
        if node < num_nodes - 1:
            q_peak, q_total, _q_blocks = _load_row_stats(
                peaks, masses, num_nodes + node, num_blocks, inverse_temperature, BLOCKS
            )
            blocks = tl.arange(0, BLOCKS)
            excess = tl.load(residuals + node * num_blocks + blocks, mask=blocks < num_blocks, other=0.0)
            if node < num_kept:
                pick = tl.load(tokens + node + 1).to(tl.int32)
            elif tl.sum(excess, 0) > 0:
                block, point = _invert(excess, uniform * tl.sum(excess, 0), BLOCKS)
                p = _load_block(logits + row, block, vocab, floor, BLOCK)
                p = weight * _probability(p, p_peak, p_total, inverse_temperature)
                q = _load_block(draft_logits + row, block, vocab, -float("inf"), BLOCK)
                q = _probability(q, q_peak, q_total, inverse_temperature)
                offset, _ = _invert(tl.maximum(p - q, 0.0), point, BLOCK)
                pick = block * BLOCK + offset
    return pick


@triton.jit
def walk_kernel(
    logits, draft_logits, floors, tokens, parents, uniforms, peaks, masses, residuals, verdict,
    num_nodes, vocab, num_blocks, inverse_temperature,
    GREEDY: tl.constexpr, TRUNCATED: tl.constexpr, RATIO_TEST: tl.constexpr, BLOCKWISE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    nodes = tl.arange(0, NODES)
    node_tokens = tl.load(tokens + nodes, mask=nodes < num_nodes, other=-1)
    node_parents = tl.load(parents + nodes, mask=nodes < num_nodes, other=-1)
    path = tl.full((NODES,), -1, tl.int32)
    picks = tl.full((NODES,), -1, tl.int32)
    node = tl.full((), 0, tl.int32)
    depth = tl.full((), 0, tl.int32)
    num_kept, weight = tl.full((), 0, tl.int32), tl.full((), 1.0, tl.float32)
    if RATIO_TEST:
        num_kept, weight = _judge_chain(
            logits, draft_logits, floors, tokens, uniforms, peaks, masses, residuals, num_nodes, vocab, num_blocks,
            inverse_temperature, TRUNCATED, BLOCKWISE, BLOCKS,
        )  # fmt: skip
    while node < num_nodes:
        if GREEDY:
            pick = _pick_greedy(logits + node.to(tl.int64) * vocab, peaks, node, vocab, num_blocks, BLOCK, BLOCKS)
        else:
            pick = _pick_sampled(
                logits, draft_logits, tokens, uniforms, peaks, masses, residuals, _load_floor(floors, node, TRUNCATED),
                node, num_kept, weight, num_nodes, vocab, num_blocks, inverse_temperature, RATIO_TEST, BLOCK, BLOCKS,
            )  # fmt: skip
        path = tl.where(nodes == depth, node, path)
        picks = tl.where(nodes == depth, pick, picks)
        node = tl.min(tl.where((node_parents == node) & (node_tokens == pick), nodes, NODES), 0)
        depth += 1
    tl.store(verdict + nodes, path.to(tl.int64), mask=nodes < num_nodes)
    tl.store(verdict + num_nodes + nodes, picks.to(tl.int64), mask=nodes < num_nodes)


def verify_fused(inputs: VerifyInputs, block: int = 2048) -> Tensor:
    """The same contract as `verify_reference`. The result stays on the device, and nothing here waits for it."""
    logits, tokens = inputs.logits.contiguous(), inputs.tokens.contiguous()
    num_nodes, vocab = logits.shape
    num_blocks = triton.cdiv(vocab, block)
    greedy = inputs.uniforms is None
    ratio_test = not greedy and inputs.draft_logits is not None and num_nodes > 1
    truncated = not greedy and inputs.floors is not None
    inverse_temperature = 1.0 if greedy else 1.0 / inputs.temperature
    # A kernel never reads an argument that its flags turn off, but it needs some pointer in that place.
    draft_logits, floors, uniforms = (
        logits if tensor is None else tensor.contiguous()
        for tensor in (inputs.draft_logits, inputs.floors, inputs.uniforms)
    )
    # The target's rows, then the draft's.
    peaks, masses, residuals = logits.new_empty((3, 2 * num_nodes, num_blocks), dtype=torch.float32)
    verdict = logits.new_empty((2, num_nodes), dtype=torch.int64)
    options = {"BLOCK": block, "BLOCKS": triton.next_power_of_2(num_blocks)}
    options |= {"TRUNCATED": truncated, "BLOCKWISE": ratio_test and inputs.is_blockwise}

    with torch.cuda.device_of(logits):
        block_stats_kernel[num_nodes, num_blocks](
            logits, draft_logits, floors, peaks, masses, num_nodes, vocab, inverse_temperature,
            TRUNCATED=truncated, RATIO_TEST=ratio_test, BLOCK=block,
        )  # fmt: skip
        if ratio_test:
            residual_kernel[num_nodes - 1, num_blocks](
                logits, draft_logits, floors, tokens, peaks, masses, residuals, num_nodes, vocab, inverse_temperature,
                **options,
            )  # fmt: skip
        walk_kernel[(1,)](
            logits, draft_logits, floors, tokens, inputs.parents.contiguous(), uniforms,
            peaks, masses, residuals, verdict, num_nodes, vocab, num_blocks, inverse_temperature,
            GREEDY=greedy, RATIO_TEST=ratio_test, NODES=triton.next_power_of_2(num_nodes), **options,
        )  # fmt: skip
    return verdict

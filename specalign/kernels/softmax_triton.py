"""Computes softmax probabilities in Triton without storing them, for the verification kernels in verify_triton.py.

The vocabulary is cut into blocks of BLOCK tokens. `block_stats_kernel` reduces each block of each row of logits to its
maximum and its sum of exponentials. From those two tables, [rows, blocks] each, a later kernel gets the probability of
any token or block cheaply. Each sequence has its own tables, in which node i has row 2i for the target's logits, and
row 2i + 1 for the drafter's.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import triton
import triton.language as tl


@triton.jit
def load_block(row, block, vocab_size, floor, BLOCK: tl.constexpr):
    """Loads one block of a row of logits. Logits below `floor`, or beyond the vocabulary, become -inf.

    So does NaN, on which the threads of a program could disagree about an argmax, and then about where to walk.
    """
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, mask=ids < vocab_size, other=-float("inf")).to(tl.float32)
    return tl.where(logits >= floor, logits, -float("inf"))


@triton.jit
def load_floor(floors, node, TRUNCATED: tl.constexpr):
    """Loads the lowest logit that top-k and top-p keep at a node, which is -inf if neither is set."""
    floor = tl.full((), -float("inf"), tl.float32)
    if TRUNCATED:
        floor = tl.load(floors + node).to(tl.float32)
    return floor


@triton.jit
def _store_block_stats(logits, maxima, exp_sums, index, inverse_temperature):
    """Stores a block's largest logit, and its sum of exponentials relative to that logit."""
    max_logit = tl.max(logits, 0)
    # A block that is all -inf must give a sum of 0, and not NaN.
    finite_max = tl.where(max_logit == -float("inf"), 0.0, max_logit)
    tl.store(maxima + index, max_logit)
    tl.store(exp_sums + index, tl.sum(tl.exp((logits - finite_max) * inverse_temperature), 0))


@triton.jit
def is_real_node(parents, node, num_nodes):
    """Returns whether a node exists, and is not padding."""
    return (node == 0) | (tl.load(parents + node, mask=node < num_nodes, other=-1) >= 0)


@triton.jit(do_not_specialize=["floors", "parents", "num_nodes"])
def block_stats_kernel(
    logits, draft_logits, floors, parents, maxima, exp_sums, num_nodes, vocab_size, inverse_temperature,
    TRUNCATED: tl.constexpr, SAMPLED_CHAIN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills `maxima` and `exp_sums`. One program reduces one block of one node, for the target and for the drafter.

    The rows of padding are neither read nor written.
    """
    node = tl.program_id(0)
    block = tl.program_id(1)
    num_blocks = tl.num_programs(1)
    sequence = tl.program_id(2).to(tl.int64)

    # From here on, every pointer is to this sequence's part.
    logits += sequence * num_nodes * vocab_size
    draft_logits += sequence * (num_nodes - 1) * vocab_size
    floors += sequence * num_nodes
    parents += sequence * num_nodes
    maxima += sequence * 2 * num_nodes * num_blocks
    exp_sums += sequence * 2 * num_nodes * num_blocks

    row_start = node.to(tl.int64) * vocab_size
    if is_real_node(parents, node, num_nodes):
        p_logits = load_block(logits + row_start, block, vocab_size, load_floor(floors, node, TRUNCATED), BLOCK)
        _store_block_stats(p_logits, maxima, exp_sums, 2 * node * num_blocks + block, inverse_temperature)

    if SAMPLED_CHAIN:  # noqa: SIM102 (the outer test is resolved at compile time)
        if is_real_node(parents, node + 1, num_nodes):
            q_logits = load_block(draft_logits + row_start, block, vocab_size, -float("inf"), BLOCK)
            _store_block_stats(q_logits, maxima, exp_sums, (2 * node + 1) * num_blocks + block, inverse_temperature)


@triton.jit
def load_row_stats(maxima, exp_sums, row, num_blocks, inverse_temperature, PADDED_BLOCKS: tl.constexpr):
    """Returns a row's largest logit, its softmax denominator, and the total probability in each of its blocks."""
    blocks = tl.arange(0, PADDED_BLOCKS)
    block_maxima = tl.load(maxima + row * num_blocks + blocks, mask=blocks < num_blocks, other=-float("inf"))
    block_sums = tl.load(exp_sums + row * num_blocks + blocks, mask=blocks < num_blocks, other=0.0)

    max_logit = tl.max(block_maxima, 0)
    block_sums *= tl.exp((block_maxima - max_logit) * inverse_temperature)
    denominator = tl.sum(block_sums, 0)
    return max_logit, denominator, block_sums / denominator


@triton.jit
def softmax(logits, max_logit, denominator, inverse_temperature):
    """Turns some of a row's logits into probabilities, given the row's statistics from `load_row_stats`."""
    return tl.exp((logits - max_logit) * inverse_temperature) / denominator


@triton.jit
def invert_cdf(weights, threshold, SIZE: tl.constexpr):
    """Returns the index at which the running sum of `weights` exceeds `threshold`, and what is left of it there."""
    indices = tl.arange(0, SIZE)
    exceeds = (tl.cumsum(weights, 0) > threshold) & (weights > 0)
    first_exceeding = tl.min(tl.where(exceeds, indices, SIZE), 0)
    # Rounding can leave the threshold above the total. The last index with any weight is then chosen.
    last_with_weight = tl.max(tl.where(weights > 0, indices, 0), 0)
    chosen = tl.minimum(first_exceeding, last_with_weight)
    return chosen, threshold - tl.sum(tl.where(indices < chosen, weights, 0.0), 0)

"""Verifies a batch of drafts in Triton. verify.py explains the rules, and holds the reference.

The vocabulary is cut into blocks, which have nothing to do with block verification. There are up to three launches,
and none writes more than a few values for each block of each node:

1. `block_stats_kernel` reduces every block of every node's logits to a maximum and a sum of exponentials.
2. For a sampled chain, `residual_kernel` sums the residual distribution over every block.
3. `walk_kernel` walks down each tree in one program. At each node it chooses a block from those sums, and then reads
   only that block to choose the token.

The kernels are compiled for each combination of these constants:

- GREEDY: the next token is the argmax.
- TRUNCATED: top-k or top-p is set, so `floors` is read.
- SAMPLED_CHAIN: there are draft logits, so the rule is token or block verification.
- BLOCK_VERIFICATION: it is the latter.
- BLOCK: the number of tokens in a block.
- PADDED_BLOCKS and PADDED_NODES: the numbers of blocks and of nodes, rounded up to a power of two for `tl.arange`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import torch
import triton
import triton.language as tl
from torch import Tensor

from specalign.kernels.rejection_triton import find_accepted_prefix, load_draft_token, residual_kernel
from specalign.kernels.softmax_triton import (
    block_stats_kernel,
    invert_cdf,
    load_block,
    load_floor,
    load_row_stats,
    softmax,
)
from specalign.kernels.verify_inputs import VerifyInputs

BLOCK_SIZE = 2048
# All drafts of up to this many nodes share one compiled `walk_kernel`.
_MIN_PADDED_NODES = 128


@triton.jit
def _greedy_token(row, maxima, node, vocab_size, num_blocks, BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr):
    """Returns the argmax of a node's row of logits. A tie goes to the lowest token id."""
    blocks = tl.arange(0, PADDED_BLOCKS)
    block_maxima = tl.load(maxima + 2 * node * num_blocks + blocks, mask=blocks < num_blocks, other=-float("inf"))
    block = tl.argmax(block_maxima, 0)
    return block * BLOCK + tl.argmax(load_block(row, block, vocab_size, -float("inf"), BLOCK), 0)


@triton.jit
def _sampled_token(
    logits, draft_logits, tokens, uniforms, maxima, exp_sums, residual_sums,
    floor, node, num_accepted, weight, chain_length, vocab_size, num_blocks, inverse_temperature,
    SAMPLED_CHAIN: tl.constexpr, BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Returns the token that follows `node` when sampling: a sample from p, a draft token or a recovered token."""
    row_start = node.to(tl.int64) * vocab_size
    uniform = tl.load(uniforms + 2 * node + 1)

    # Sample from p: first a block, and then a token in it. At the end of a sampled chain, this is the bonus token.
    p_max, p_sum, p_blocks = load_row_stats(maxima, exp_sums, 2 * node, num_blocks, inverse_temperature, PADDED_BLOCKS)
    block, threshold = invert_cdf(p_blocks, uniform * tl.sum(p_blocks, 0), PADDED_BLOCKS)
    p = softmax(load_block(logits + row_start, block, vocab_size, floor, BLOCK), p_max, p_sum, inverse_temperature)
    offset, _ = invert_cdf(p, threshold, BLOCK)
    token = block * BLOCK + offset

    if SAMPLED_CHAIN:  # noqa: SIM102 (the outer test is resolved at compile time)
        if node < chain_length - 1:
            q_max, q_sum, _q_blocks = load_row_stats(
                maxima, exp_sums, 2 * node + 1, num_blocks, inverse_temperature, PADDED_BLOCKS
            )
            blocks = tl.arange(0, PADDED_BLOCKS)
            residual = tl.load(residual_sums + node * num_blocks + blocks, mask=blocks < num_blocks, other=0.0)

            if node < num_accepted:
                token = load_draft_token(tokens, node, vocab_size)
            elif tl.sum(residual, 0) > 0:
                # Sample the recovered token from the residual. If that is empty, the sample from p is kept.
                block, threshold = invert_cdf(residual, uniform * tl.sum(residual, 0), PADDED_BLOCKS)
                p_logits = load_block(logits + row_start, block, vocab_size, floor, BLOCK)
                weighted_p = weight * softmax(p_logits, p_max, p_sum, inverse_temperature)
                q_logits = load_block(draft_logits + row_start, block, vocab_size, -float("inf"), BLOCK)
                q = softmax(q_logits, q_max, q_sum, inverse_temperature)
                offset, _ = invert_cdf(tl.maximum(weighted_p - q, 0.0), threshold, BLOCK)
                token = block * BLOCK + offset
    return token


@triton.jit(do_not_specialize=["floors", "tokens", "parents", "uniforms", "num_nodes"])
def walk_kernel(
    logits, draft_logits, floors, tokens, parents, uniforms, maxima, exp_sums, residual_sums, result,
    num_nodes, vocab_size, num_blocks, inverse_temperature,
    GREEDY: tl.constexpr, TRUNCATED: tl.constexpr, SAMPLED_CHAIN: tl.constexpr, BLOCK_VERIFICATION: tl.constexpr,
    BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr, PADDED_NODES: tl.constexpr,
):  # fmt: skip
    """Walks down from a sequence's root, and writes its accepted path and output tokens to `result`."""
    sequence = tl.program_id(0).to(tl.int64)

    # From here on, every pointer is to this sequence's part.
    logits += sequence * num_nodes * vocab_size
    draft_logits += sequence * (num_nodes - 1) * vocab_size
    floors += sequence * num_nodes
    tokens += sequence * num_nodes
    parents += sequence * num_nodes
    uniforms += sequence * 2 * num_nodes
    maxima += sequence * 2 * num_nodes * num_blocks
    exp_sums += sequence * 2 * num_nodes * num_blocks
    residual_sums += sequence * num_nodes * num_blocks
    result += sequence * 2 * num_nodes

    nodes = tl.arange(0, PADDED_NODES)
    node_tokens = tl.load(tokens + nodes, mask=nodes < num_nodes, other=-1)
    node_parents = tl.load(parents + nodes, mask=nodes < num_nodes, other=-1)
    path = tl.full((PADDED_NODES,), -1, tl.int32)
    output_tokens = tl.full((PADDED_NODES,), -1, tl.int32)
    node = tl.full((), 0, tl.int32)
    depth = tl.full((), 0, tl.int32)

    chain_length = 1 + tl.sum(((nodes > 0) & (node_parents >= 0)).to(tl.int32), 0)
    num_accepted = tl.full((), 0, tl.int32)
    weight = tl.full((), 1.0, tl.float32)
    if SAMPLED_CHAIN:
        num_accepted, weight = find_accepted_prefix(
            logits, draft_logits, floors, tokens, uniforms, maxima, exp_sums, residual_sums,
            chain_length, vocab_size, num_blocks, inverse_temperature,
            TRUNCATED, BLOCK_VERIFICATION, PADDED_BLOCKS,
        )  # fmt: skip

    while node < num_nodes:
        if GREEDY:
            row = logits + node.to(tl.int64) * vocab_size
            next_token = _greedy_token(row, maxima, node, vocab_size, num_blocks, BLOCK, PADDED_BLOCKS)
        else:
            floor = load_floor(floors, node, TRUNCATED)
            next_token = _sampled_token(
                logits, draft_logits, tokens, uniforms, maxima, exp_sums, residual_sums,
                floor, node, num_accepted, weight, chain_length, vocab_size, num_blocks, inverse_temperature,
                SAMPLED_CHAIN, BLOCK, PADDED_BLOCKS,
            )  # fmt: skip
        # The caller indexes with this token, so it must be in the vocabulary whatever the logits hold.
        next_token = tl.minimum(next_token, vocab_size - 1)
        path = tl.where(nodes == depth, node, path)
        output_tokens = tl.where(nodes == depth, next_token, output_tokens)

        # Move to the first child that holds the token. If there is none, `node` goes out of range and the walk ends.
        is_match = (nodes > node) & (node_parents == node) & (node_tokens == next_token)
        node = tl.min(tl.where(is_match, nodes, PADDED_NODES), 0)
        depth += 1

    tl.store(result + nodes, path.to(tl.int64), mask=nodes < num_nodes)
    tl.store(result + num_nodes + nodes, output_tokens.to(tl.int64), mask=nodes < num_nodes)


def verify_fused(inputs: VerifyInputs, block: int = BLOCK_SIZE) -> Tensor:
    """Computes what `verify_reference` does, with `block` tokens in each block of the vocabulary.

    The walk follows the parents, so the tree mask is not read.
    """
    logits = inputs.logits.contiguous()
    tokens = inputs.tokens.contiguous()
    parents = inputs.parents.contiguous()
    # A kernel never reads an argument that its flags turn off, but it needs some pointer in that place.
    draft_logits = logits if inputs.draft_logits is None else inputs.draft_logits.contiguous()
    floors = logits if inputs.floors is None else inputs.floors.contiguous()
    uniforms = logits if inputs.uniforms is None else inputs.uniforms.contiguous()

    batch_size, num_nodes, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, block)
    padded_blocks = triton.next_power_of_2(num_blocks)
    padded_nodes = max(_MIN_PADDED_NODES, triton.next_power_of_2(num_nodes))
    is_greedy = inputs.uniforms is None
    is_truncated = not is_greedy and inputs.floors is not None
    is_sampled_chain = not is_greedy and inputs.draft_logits is not None and num_nodes > 1
    is_blockwise = is_sampled_chain and inputs.is_blockwise
    inverse_temperature = 1.0 if is_greedy else 1.0 / inputs.temperature

    maxima = logits.new_empty((batch_size, 2 * num_nodes, num_blocks), dtype=torch.float32)
    exp_sums = torch.empty_like(maxima)
    residual_sums = maxima.new_empty((batch_size, num_nodes, num_blocks))
    result = logits.new_empty((batch_size, 2, num_nodes), dtype=torch.int64)

    with torch.cuda.device_of(logits):
        block_stats_kernel[num_nodes, num_blocks, batch_size](
            logits, draft_logits, floors, parents, maxima, exp_sums, num_nodes, vocab_size, inverse_temperature,
            TRUNCATED=is_truncated, SAMPLED_CHAIN=is_sampled_chain, BLOCK=block,
        )  # fmt: skip
        if is_sampled_chain:
            residual_kernel[num_nodes - 1, num_blocks, batch_size](
                logits, draft_logits, floors, tokens, parents, maxima, exp_sums, residual_sums,
                num_nodes, vocab_size, inverse_temperature,
                TRUNCATED=is_truncated, BLOCK_VERIFICATION=is_blockwise, BLOCK=block, PADDED_BLOCKS=padded_blocks,
            )  # fmt: skip
        walk_kernel[(batch_size,)](
            logits, draft_logits, floors, tokens, parents, uniforms, maxima, exp_sums, residual_sums, result,
            num_nodes, vocab_size, num_blocks, inverse_temperature,
            GREEDY=is_greedy, TRUNCATED=is_truncated, SAMPLED_CHAIN=is_sampled_chain, BLOCK_VERIFICATION=is_blockwise,
            BLOCK=block, PADDED_BLOCKS=padded_blocks, PADDED_NODES=padded_nodes,
        )  # fmt: skip
    return result

"""Token verification and block verification of a sampled chain, in Triton.

verify.py explains the rules, and verify_triton.py the launches and their flags. p is the target's distribution, and q
is the drafter's. Token verification shares block verification's code for the residual, with every prefix weight at 1.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import triton
import triton.language as tl

from specalign.kernels.softmax_triton import is_real_node, load_block, load_floor, load_row_stats, softmax


@triton.jit
def load_draft_token(tokens, node, vocab_size):
    """Loads the draft token that follows `node` in a chain. It is used as an index, so it is clamped."""
    return tl.minimum(tl.maximum(tl.load(tokens + node + 1), 0), vocab_size - 1).to(tl.int32)


@triton.jit
def _draft_token_probabilities(
    logits, draft_logits, floors, tokens, maxima, exp_sums,
    node, vocab_size, num_blocks, inverse_temperature,
    TRUNCATED: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Returns p and q of the draft token that follows `node`."""
    index = node.to(tl.int64) * vocab_size + load_draft_token(tokens, node, vocab_size)
    p_row = 2 * node
    q_row = 2 * node + 1
    p_max, p_sum, _p_blocks = load_row_stats(maxima, exp_sums, p_row, num_blocks, inverse_temperature, PADDED_BLOCKS)
    q_max, q_sum, _q_blocks = load_row_stats(maxima, exp_sums, q_row, num_blocks, inverse_temperature, PADDED_BLOCKS)

    p_logit = tl.load(logits + index).to(tl.float32)
    q_logit = tl.load(draft_logits + index).to(tl.float32)
    p_logit = tl.where(p_logit < load_floor(floors, node, TRUNCATED), -float("inf"), p_logit)

    draft_p = softmax(p_logit, p_max, p_sum, inverse_temperature)
    draft_q = softmax(q_logit, q_max, q_sum, inverse_temperature)
    return draft_p, draft_q


@triton.jit(do_not_specialize=["floors", "tokens", "parents", "num_nodes"])
def residual_kernel(
    logits, draft_logits, floors, tokens, parents, maxima, exp_sums, residual_sums,
    num_nodes, vocab_size, inverse_temperature,
    TRUNCATED: tl.constexpr, BLOCK_VERIFICATION: tl.constexpr, BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Fills `residual_sums`. One program sums the residual, max(weight * p - q, 0), over one block of one node."""
    node = tl.program_id(0)
    block = tl.program_id(1)
    num_blocks = tl.num_programs(1)
    sequence = tl.program_id(2).to(tl.int64)

    # From here on, every pointer is to this sequence's part.
    logits += sequence * num_nodes * vocab_size
    draft_logits += sequence * (num_nodes - 1) * vocab_size
    floors += sequence * num_nodes
    tokens += sequence * num_nodes
    parents += sequence * num_nodes
    maxima += sequence * 2 * num_nodes * num_blocks
    exp_sums += sequence * 2 * num_nodes * num_blocks
    residual_sums += sequence * num_nodes * num_blocks

    # A node that no draft token follows has no residual.
    if not is_real_node(parents, node + 1, num_nodes):
        return

    # The weight of the prefix that ends at this node.
    weight = tl.full((), 1.0, tl.float32)
    ancestor = tl.full((), 0, tl.int32)
    if BLOCK_VERIFICATION:
        while ancestor < node:
            draft_p, draft_q = _draft_token_probabilities(
                logits, draft_logits, floors, tokens, maxima, exp_sums,
                ancestor, vocab_size, num_blocks, inverse_temperature,
                TRUNCATED, PADDED_BLOCKS,
            )  # fmt: skip
            weight = tl.minimum(weight * (draft_p / draft_q), 1.0, propagate_nan=tl.PropagateNan.ALL)
            ancestor += 1

    row_start = node.to(tl.int64) * vocab_size
    p_row = 2 * node
    q_row = 2 * node + 1
    p_max, p_sum, _p_blocks = load_row_stats(maxima, exp_sums, p_row, num_blocks, inverse_temperature, PADDED_BLOCKS)
    q_max, q_sum, _q_blocks = load_row_stats(maxima, exp_sums, q_row, num_blocks, inverse_temperature, PADDED_BLOCKS)
    p_logits = load_block(logits + row_start, block, vocab_size, load_floor(floors, node, TRUNCATED), BLOCK)
    q_logits = load_block(draft_logits + row_start, block, vocab_size, -float("inf"), BLOCK)

    difference = weight * softmax(p_logits, p_max, p_sum, inverse_temperature)
    difference -= softmax(q_logits, q_max, q_sum, inverse_temperature)
    tl.store(residual_sums + node * num_blocks + block, tl.sum(tl.maximum(difference, 0.0), 0))


@triton.jit
def find_accepted_prefix(
    logits, draft_logits, floors, tokens, uniforms, maxima, exp_sums, residual_sums,
    chain_length, vocab_size, num_blocks, inverse_temperature,
    TRUNCATED: tl.constexpr, BLOCK_VERIFICATION: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Returns how many tokens of a sampled chain are accepted, and the weight of that prefix.

    `chain_length` counts the chain's nodes, with the root and without the padding.
    """
    node = tl.full((), 0, tl.int32)
    num_accepted = tl.full((), 0, tl.int32)
    weight = tl.full((), 1.0, tl.float32)
    accepted_weight = tl.full((), 1.0, tl.float32)
    blocks = tl.arange(0, PADDED_BLOCKS)

    while node < chain_length - 1:
        draft_p, draft_q = _draft_token_probabilities(
            logits, draft_logits, floors, tokens, maxima, exp_sums,
            node, vocab_size, num_blocks, inverse_temperature,
            TRUNCATED, PADDED_BLOCKS,
        )  # fmt: skip
        uniform = tl.load(uniforms + 2 * node)

        if BLOCK_VERIFICATION:
            weight = tl.minimum(weight * (draft_p / draft_q), 1.0, propagate_nan=tl.PropagateNan.ALL)
            is_whole_draft = node == chain_length - 2
            is_stored = blocks < tl.where(is_whole_draft, 0, num_blocks)
            residual = tl.load(residual_sums + (node + 1) * num_blocks + blocks, mask=is_stored, other=0.0)
            residual_mass = tl.where(is_whole_draft, weight, tl.sum(residual, 0))
            prefix_passes = uniform * (residual_mass + (1 - weight)) < residual_mass
        else:
            # Token verification accepts a token only if it accepted every token before it.
            prefix_passes = (uniform * draft_q < draft_p) & (num_accepted == node)

        node += 1
        num_accepted = tl.where(prefix_passes, node, num_accepted)
        accepted_weight = tl.where(prefix_passes, weight, accepted_weight)
    return num_accepted, accepted_weight

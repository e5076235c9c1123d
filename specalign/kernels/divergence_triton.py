"""Computes the loss and its gradient in one Triton kernel. No GPU has run this code.

divergence.py holds the reference, which uses the same names. One program handles one row. It reads each model's logits
three times, a block at a time: for the softmax's normaliser, for the divergences, and for the gradient. The gradient is
the only tensor of the vocabulary's size that is written.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import torch
import triton
import triton.language as tl

from specalign.kernels.divergence_types import Chunk, DivergenceOutput
from specalign.kernels.loss import LOG_FLOOR, MIN_OVERLAP, MIX_RATE, Loss

CONSTANTS = {"MIX_RATE": MIX_RATE, "LOG_FLOOR": LOG_FLOOR, "MIN_OVERLAP": MIN_OVERLAP}


@triton.jit
def _load_logits(row, offsets, ids, vocab_size):
    """Loads a row's logits at `ids`, plus their offsets. Ids beyond the vocabulary get -inf."""
    logits = tl.load(row + ids, mask=ids < vocab_size, other=-float("inf")).to(tl.float32)
    return logits + tl.load(offsets + ids, mask=ids < vocab_size, other=0.0)


@triton.jit
def _log_sum_exp(row, offsets, vocab_size, BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr):
    """Computes the log of a row's softmax denominator in one pass, with a running maximum."""
    # The maximum starts finite, so that a block of -inf gives no NaN.
    max_logit = tl.full((), -1e38, tl.float32)
    exp_sum = tl.full((), 0.0, tl.float32)
    for block in range(NUM_BLOCKS):
        logits = _load_logits(row, offsets, block * BLOCK + tl.arange(0, BLOCK), vocab_size)
        new_max = tl.maximum(max_logit, tl.max(logits, 0))
        exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logits - new_max), 0)
        max_logit = new_max
    return max_logit + tl.log(exp_sum)


@triton.jit
def _log_ratio(log_q, log_p, LOG_FLOOR: tl.constexpr):
    """Computes log(q / p) for reverse KL, and gives 0 where q is 0."""
    return tl.where(tl.exp(log_q) == 0, 0.0, log_q - tl.maximum(log_p, LOG_FLOOR))


@triton.jit
def divergence_kernel(
    student, teacher, offsets, coverage, weights, labels,  # the fields of Chunk
    losses, overlaps, ranks, gradient,  # the fields of DivergenceOutput
    kl, reverse_kl, tv, lk_log, lk_mix, ce,  # the fields of Loss
    vocab_size,
    MIX_RATE: tl.constexpr, LOG_FLOOR: tl.constexpr, MIN_OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes one row's loss, overlap, rank and gradient."""
    row = tl.program_id(0)
    row_start = row.to(tl.int64) * vocab_size

    # First pass: the normalisers.
    student_normaliser = _log_sum_exp(student + row_start, offsets, vocab_size, BLOCK, NUM_BLOCKS)
    teacher_normaliser = _log_sum_exp(teacher + row_start, offsets, vocab_size, BLOCK, NUM_BLOCKS)

    row_weight = tl.load(weights + row)
    row_coverage = tl.load(coverage + row)
    label = tl.load(labels + row)
    label_logit = tl.load(student + row_start + label).to(tl.float32)

    # Second pass: the divergences, and the label's rank.
    kl_sum = tl.full((), 0.0, tl.float32)
    reverse_kl_sum = tl.full((), 0.0, tl.float32)
    overlap = tl.full((), 0.0, tl.float32)
    q_below_sum = tl.full((), 0.0, tl.float32)
    rank = tl.full((), 0, tl.int32)
    for block in range(NUM_BLOCKS):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        log_q = _load_logits(student + row_start, offsets, ids, vocab_size) - student_normaliser
        log_p = _load_logits(teacher + row_start, offsets, ids, vocab_size) - teacher_normaliser
        q = tl.exp(log_q)
        p = tl.exp(log_p)

        kl_sum += tl.sum(p * (tl.where(p == 0, 0.0, log_p) - tl.where(p == 0, 0.0, log_q)), 0)
        reverse_kl_sum += tl.sum(q * _log_ratio(log_q, log_p, LOG_FLOOR), 0)
        overlap += tl.sum(tl.minimum(q, row_coverage * p), 0)
        q_below_sum += tl.sum(tl.where(q < row_coverage * p, q, 0.0), 0)

        logits = tl.load(student + row_start + ids, mask=ids < vocab_size, other=0.0).to(tl.float32)
        rank += tl.sum(tl.where((logits <= label_logit) | (ids >= vocab_size), 0, 1), 0)

    overlap = tl.maximum(overlap, MIN_OVERLAP)
    kl_share = tl.exp(-MIX_RATE * overlap)
    kl_weight = kl + lk_mix * kl_share
    tv_weight = tv + lk_mix * (1 - kl_share)

    # Third pass: the gradient.
    for block in range(NUM_BLOCKS):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        log_q = _load_logits(student + row_start, offsets, ids, vocab_size) - student_normaliser
        log_p = _load_logits(teacher + row_start, offsets, ids, vocab_size) - teacher_normaliser
        q = tl.exp(log_q)
        p = tl.exp(log_p)

        grad = kl_weight * (q - p) + ce * (q - tl.where(ids == label, 1.0, 0.0))
        grad += reverse_kl * q * (_log_ratio(log_q, log_p, LOG_FLOOR) - reverse_kl_sum)
        grad -= (tv_weight + lk_log / overlap) * q * (tl.where(q < row_coverage * p, 1.0, 0.0) - q_below_sum)
        tl.store(gradient + row_start + ids, (grad * row_weight).to(gradient.dtype.element_ty), mask=ids < vocab_size)

    loss = kl_weight * kl_sum + reverse_kl * reverse_kl_sum + tv_weight * (1 - overlap) - lk_log * tl.log(overlap)
    tl.store(losses + row, (loss - ce * (label_logit + tl.load(offsets + label) - student_normaliser)) * row_weight)
    tl.store(overlaps + row, overlap)
    tl.store(ranks + row, rank.to(tl.int64))


def divergence_fused(chunk: Chunk, loss: Loss, block: int = 4096) -> DivergenceOutput:
    """Computes what `divergence_reference` does, reading `block` logits of a row at a time."""
    inputs = Chunk(
        student=chunk.student.contiguous(),
        teacher=chunk.teacher.contiguous(),
        offsets=chunk.offsets.float().contiguous(),
        coverage=chunk.coverage.float().contiguous(),
        weights=chunk.weights.float().contiguous(),
        labels=chunk.labels.long().contiguous(),
    )
    output = DivergenceOutput.empty_for(inputs)
    term_weights = [float(weight) for weight in loss]
    num_rows, vocab_size = chunk.student.shape

    with torch.cuda.device_of(chunk.student):
        divergence_kernel[(num_rows,)](
            *inputs,
            *output,
            *term_weights,
            vocab_size,
            **CONSTANTS,
            BLOCK=block,
            NUM_BLOCKS=triton.cdiv(vocab_size, block),
            num_warps=16,
        )
    return output

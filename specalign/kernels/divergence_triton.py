"""The fused loss in Triton; divergence.py holds the reference. No GPU has run this code.

One program reads a row of each model's logits three times, and writes only the gradient.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import torch
import triton
import triton.language as tl

from specalign.kernels.divergence import Chunk, Scored
from specalign.kernels.loss import LOG_FLOOR, MIN_OVERLAP, MIX_RATE, Loss

CONSTANTS = {"MIX_RATE": MIX_RATE, "LOG_FLOOR": LOG_FLOOR, "MIN_OVERLAP": MIN_OVERLAP}


@triton.jit
def _load_logits(row, offsets, ids, vocab):
    logits = tl.load(row + ids, mask=ids < vocab, other=-float("inf")).to(tl.float32)
    return logits + tl.load(offsets + ids, mask=ids < vocab, other=0.0)


@triton.jit
def _log_sum_exp(row, offsets, vocab, BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr):
    # A finite start, so that a block of -inf gives no NaN.
    peak, total = tl.full((), -1e38, tl.float32), tl.full((), 0.0, tl.float32)
    for block in range(NUM_BLOCKS):
        logits = _load_logits(row, offsets, block * BLOCK + tl.arange(0, BLOCK), vocab)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), 0)
        peak = new_peak
    return peak + tl.log(total)


@triton.jit
def _log_ratio(log_q, log_p, LOG_FLOOR: tl.constexpr):
    return tl.where(tl.exp(log_q) == 0, 0.0, log_q - tl.maximum(log_p, LOG_FLOOR))


@triton.jit
def divergence_kernel(
    student, teacher, offsets, coverage, weights, labels, losses, overlaps, ranks, gradient,
    kl, reverse_kl, tv, lk_log, lk_mix, ce, vocab,
    MIX_RATE: tl.constexpr, LOG_FLOOR: tl.constexpr, MIN_OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    start = row.to(tl.int64) * vocab
    student_norm = _log_sum_exp(student + start, offsets, vocab, BLOCK, NUM_BLOCKS)
    teacher_norm = _log_sum_exp(teacher + start, offsets, vocab, BLOCK, NUM_BLOCKS)
    weight, covered, label = tl.load(weights + row), tl.load(coverage + row), tl.load(labels + row)
    bar, zero = tl.load(student + start + label).to(tl.float32), tl.full((), 0.0, tl.float32)
    forward, reverse, overlap, short, above = zero, zero, zero, zero, tl.full((), 0, tl.int32)
    for block in range(NUM_BLOCKS):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        log_q = _load_logits(student + start, offsets, ids, vocab) - student_norm
        log_p = _load_logits(teacher + start, offsets, ids, vocab) - teacher_norm
        q, p = tl.exp(log_q), tl.exp(log_p)
        forward += tl.sum(p * (tl.where(p == 0, 0.0, log_p) - tl.where(p == 0, 0.0, log_q)), 0)
        reverse += tl.sum(q * _log_ratio(log_q, log_p, LOG_FLOOR), 0)
        overlap += tl.sum(tl.minimum(q, covered * p), 0)
        short += tl.sum(tl.where(q < covered * p, q, 0.0), 0)
        logits = tl.load(student + start + ids, mask=ids < vocab, other=0.0).to(tl.float32)
        above += tl.sum(tl.where((logits <= bar) | (ids >= vocab), 0, 1), 0)
    overlap = tl.maximum(overlap, MIN_OVERLAP)
    share = tl.exp(-MIX_RATE * overlap)
    of_kl, of_tv = kl + lk_mix * share, tv + lk_mix * (1 - share)
    for block in range(NUM_BLOCKS):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        log_q = _load_logits(student + start, offsets, ids, vocab) - student_norm
        log_p = _load_logits(teacher + start, offsets, ids, vocab) - teacher_norm
        q, p = tl.exp(log_q), tl.exp(log_p)
        slope = of_kl * (q - p) + ce * (q - tl.where(ids == label, 1.0, 0.0))
        slope += reverse_kl * q * (_log_ratio(log_q, log_p, LOG_FLOOR) - reverse)
        slope -= (of_tv + lk_log / overlap) * q * (tl.where(q < covered * p, 1.0, 0.0) - short)
        tl.store(gradient + start + ids, (slope * weight).to(gradient.dtype.element_ty), mask=ids < vocab)
    loss = of_kl * forward + reverse_kl * reverse + of_tv * (1 - overlap) - lk_log * tl.log(overlap)
    tl.store(losses + row, (loss - ce * (bar + tl.load(offsets + label) - student_norm)) * weight)
    tl.store(overlaps + row, overlap)
    tl.store(ranks + row, above.to(tl.int64))


def divergence_fused(chunk: Chunk, loss: Loss, block: int = 4096) -> Scored:
    tensors = *chunk[:2], *(tensor.float() for tensor in chunk[2:-1]), chunk.labels.long()
    inputs = Chunk._make(tensor.contiguous() for tensor in tensors)
    scored = Scored.empty_for(inputs)
    num_rows, vocab = chunk.student.shape
    sizes = {"BLOCK": block, "NUM_BLOCKS": triton.cdiv(vocab, block), "num_warps": 16}
    with torch.cuda.device_of(chunk.student):
        divergence_kernel[(num_rows,)](*inputs, *scored, *map(float, loss), vocab, **CONSTANTS, **sizes)
    return scored

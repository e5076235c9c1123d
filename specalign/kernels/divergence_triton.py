"""The fused KL divergence in Triton; divergence.py holds the reference. No GPU has run this code.

One program reads a row of each model's logits twice, and writes only the gradient.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so pointers and scalars carry none.

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load_logits(row, ids, vocab):
    return tl.load(row + ids, mask=ids < vocab, other=-float("inf")).to(tl.float32)


@triton.jit
def _log_sum_exp(row, vocab, BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr):
    # A finite start, so that a block of -inf gives no NaN.
    peak, total = tl.full((), -1e38, tl.float32), tl.full((), 0.0, tl.float32)
    for block in range(NUM_BLOCKS):
        logits = _load_logits(row, block * BLOCK + tl.arange(0, BLOCK), vocab)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), 0)
        peak = new_peak
    return peak + tl.log(total)


@triton.jit
def divergence_kernel(
    student, teacher, weights, labels, losses, ranks, gradient, vocab, BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr
):
    row = tl.program_id(0)
    start = row.to(tl.int64) * vocab
    student_norm = _log_sum_exp(student + start, vocab, BLOCK, NUM_BLOCKS)
    teacher_norm = _log_sum_exp(teacher + start, vocab, BLOCK, NUM_BLOCKS)
    weight, bar = tl.load(weights + row), tl.load(student + start + tl.load(labels + row)).to(tl.float32)
    terms, above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for block in range(NUM_BLOCKS):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        logits = _load_logits(student + start, ids, vocab)
        log_q, log_p = logits - student_norm, _load_logits(teacher + start, ids, vocab) - teacher_norm
        p = tl.exp(log_p)
        terms += p * (tl.where(p == 0, 0.0, log_p) - tl.where(p == 0, 0.0, log_q))
        above += tl.where((logits <= bar) | (ids >= vocab), 0, 1)
        tl.store(gradient + start + ids, ((tl.exp(log_q) - p) * weight).to(gradient.dtype.element_ty), mask=ids < vocab)
    tl.store(losses + row, tl.sum(terms, 0) * weight)
    tl.store(ranks + row, tl.sum(above, 0).to(tl.int64))


def kl_fused(
    student: Tensor, teacher: Tensor, weights: Tensor, labels: Tensor, block: int = 4096
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [tensor.contiguous() for tensor in (student, teacher, weights.float(), labels.long())]
    losses, ranks, gradient = (torch.empty_like(inputs[index]) for index in (2, 3, 0))
    num_rows, vocab = student.shape
    with torch.cuda.device_of(student):
        divergence_kernel[(num_rows,)](
            *inputs, losses, ranks, gradient, vocab, BLOCK=block, NUM_BLOCKS=triton.cdiv(vocab, block), num_warps=16
        )
    return losses, ranks, gradient

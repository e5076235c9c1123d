"""Computes a drafter's loss and its gradient from the student's and the teacher's logits, in one op.

p is the teacher's (the target's) distribution, and q is the student's (the drafter's). loss.py defines the terms.
This file has the PyTorch reference, calls the C version, and chooses between those and the Triton version.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from specalign.kernels.divergence_types import Chunk, DivergenceOutput
from specalign.kernels.loss import LOG_FLOOR, MIN_OVERLAP, MIX_RATE, Loss
from specalign.kernels.native import NativeKernel, NativeUnavailable, load_native
from specalign.kernels.path import KernelPath, triton_unsupported_reason

Divergence = Callable[[Chunk, Loss], DivergenceOutput]


def divergence_reference(chunk: Chunk, loss: Loss) -> DivergenceOutput:
    """Computes the loss and its closed-form gradient in PyTorch."""
    student = chunk.student
    labels = chunk.labels[:, None]
    log_q = (student.float() + chunk.offsets).log_softmax(-1)
    log_p = (chunk.teacher.float() + chunk.offsets).log_softmax(-1)
    q = log_q.exp()
    p = log_p.exp()

    # The divergences, each [rows, 1].
    kl = torch.where(p == 0, 0, p * (log_p - log_q)).sum(-1, keepdim=True)
    log_ratio = torch.where(q == 0, 0, log_q - log_p.clamp(min=LOG_FLOOR))
    reverse_kl = (q * log_ratio).sum(-1, keepdim=True)
    # p is normalised over this vocabulary alone. The overlap needs the teacher's probabilities over its full one.
    true_p = p * chunk.coverage[:, None]
    overlap = torch.minimum(q, true_p).sum(-1, keepdim=True).clamp(min=MIN_OVERLAP)

    # lk_mix adds to the weights of KL and of total variation. The gradient treats its shares as constants.
    kl_share = (-MIX_RATE * overlap).exp()
    kl_weight = loss.kl + loss.lk_mix * kl_share
    tv_weight = loss.tv + loss.lk_mix * (1 - kl_share)
    losses = kl_weight * kl + loss.reverse_kl * reverse_kl + tv_weight * (1 - overlap) - loss.lk_log * overlap.log()
    losses -= loss.ce * log_q.gather(1, labels)

    # Raising q raises the overlap only at the tokens where q is below the teacher's probability.
    q_below = q * (q < true_p)
    overlap_gradient = q_below - q * q_below.sum(-1, keepdim=True)
    overlap_weight = tv_weight + loss.lk_log / overlap
    gradient = kl_weight * (q - p) + loss.ce * (q - F.one_hot(chunk.labels, q.shape[1]))
    gradient += loss.reverse_kl * q * (log_ratio - reverse_kl) - overlap_weight * overlap_gradient

    # "Not at most" differs from "above" for NaN, and ranks the label last.
    ranks = (~(student <= student.gather(1, labels))).sum(-1)
    return DivergenceOutput(
        losses=losses[:, 0] * chunk.weights,
        overlaps=overlap[:, 0],
        ranks=ranks,
        gradient=(gradient * chunk.weights[:, None]).to(student.dtype),
    )


def divergence_native(kernel: NativeKernel, chunk: Chunk, loss: Loss) -> DivergenceOutput:
    """Computes what `divergence_reference` does, with the C kernel of c/divergence.h."""
    _check_for_native(chunk)
    num_rows, vocab_size = chunk.student.shape

    inputs = Chunk(
        student=chunk.student.float().contiguous(),
        teacher=chunk.teacher.float().contiguous(),
        offsets=chunk.offsets.float().contiguous(),
        coverage=chunk.coverage.float().contiguous(),
        weights=chunk.weights.float().contiguous(),
        labels=chunk.labels.long().contiguous(),
    )
    output = DivergenceOutput.empty_for(inputs)
    # These are the fields of `Loss` in c/divergence.h.
    loss_struct = torch.tensor([*loss, MIX_RATE, LOG_FLOOR, MIN_OVERLAP], dtype=torch.float32)

    pointers = [tensor.data_ptr() for tensor in (loss_struct, *inputs, *output)]
    kernel.library.divergence(*pointers, num_rows, vocab_size, torch.get_num_threads())
    return output._replace(gradient=output.gradient.to(chunk.student.dtype))


def _check_for_native(chunk: Chunk) -> None:
    """Checks the shapes and the labels. The C kernel takes raw pointers, so nothing else can catch a wrong input."""
    num_rows, vocab_size = chunk.student.shape
    shapes_match = (
        chunk.teacher.shape == (num_rows, vocab_size)
        and chunk.offsets.shape == (vocab_size,)
        and chunk.coverage.shape == chunk.weights.shape == chunk.labels.shape == (num_rows,)
    )
    if not shapes_match or not ((chunk.labels >= 0) & (chunk.labels < vocab_size)).all():
        shapes = [tensor.shape for tensor in chunk]
        raise TypeError(f"a label is out of range, or these shapes do not go together: {shapes}")


@functools.cache
def choose_divergence(device: torch.device) -> tuple[Divergence, KernelPath]:
    """Returns the fastest version of the op that works on this device, and its name."""
    if device.type == "cpu":
        kernel = load_native()
        if isinstance(kernel, NativeUnavailable):
            return divergence_reference, KernelPath("pytorch", kernel.reason)
        return functools.partial(divergence_native, kernel), KernelPath("native")

    if unsupported_reason := triton_unsupported_reason(lambda: _fused_agrees(device)):
        return divergence_reference, KernelPath("pytorch", unsupported_reason)

    from specalign.kernels.divergence_triton import divergence_fused

    return divergence_fused, KernelPath("triton")


def _fused_agrees(device: torch.device) -> bool:
    """Returns whether the Triton kernel matches the reference on a small random chunk, with every term on."""
    from specalign.kernels.divergence_triton import divergence_fused

    num_rows = 3
    vocab_size = 40
    generator = torch.Generator().manual_seed(0)
    student, teacher = torch.randn(2, num_rows, vocab_size, generator=generator).to(device)
    weights = torch.ones(num_rows, device=device)
    labels = torch.arange(num_rows, device=device)
    chunk = Chunk.plain(student, teacher, weights, labels)
    loss = Loss(kl=1, reverse_kl=1, tv=1, lk_log=1, lk_mix=1, ce=1)

    pairs = zip(divergence_fused(chunk, loss), divergence_reference(chunk, loss), strict=True)
    return all(torch.allclose(actual, expected, atol=1e-4) for actual, expected in pairs)

"""From two sets of logits to a `Loss`, its gradient, and where the student ranks a label."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.kernels.loss import LOG_FLOOR, MIN_OVERLAP, MIX_RATE, Loss
from specalign.kernels.native import NativeKernel, load_native
from specalign.kernels.path import KernelPath, triton_unsupported_reason


class Chunk(NamedTuple):
    student: Tensor  # [rows, vocabulary]
    teacher: Tensor  # [rows, vocabulary]
    offsets: Tensor  # [vocabulary]: added to both, where a token of a sample stands for several
    coverage: Tensor  # [rows]: the teacher's mass on this vocabulary, which limits the overlap
    weights: Tensor  # [rows]
    labels: Tensor  # [rows]

    @classmethod
    def plain(cls, student: Tensor, teacher: Tensor, weights: Tensor, labels: Tensor) -> "Chunk":
        """Over a whole vocabulary."""
        return cls(student, teacher, weights.new_zeros(student.shape[1]), torch.ones_like(weights), weights, labels)


class Scored(NamedTuple):
    losses: Tensor  # [rows], weighted
    overlaps: Tensor  # [rows]
    ranks: Tensor  # [rows]: the label's, from 0; last under NaN
    gradient: Tensor  # of the summed losses by the student's logits, in their dtype

    @classmethod
    def empty_for(cls, chunk: Chunk) -> "Scored":
        """For a kernel to fill."""
        return cls(*map(torch.empty_like, (chunk.weights, chunk.weights, chunk.labels, chunk.student)))


Divergence = Callable[[Chunk, Loss], Scored]


def divergence_reference(chunk: Chunk, loss: Loss) -> Scored:
    student, labels = chunk.student, chunk.labels[:, None]
    log_q, log_p = ((logits.float() + chunk.offsets).log_softmax(-1) for logits in (student, chunk.teacher))
    q, p = log_q.exp(), log_p.exp()
    gaps, reachable = torch.where(q == 0, 0, log_q - log_p.clamp(min=LOG_FLOOR)), p * chunk.coverage[:, None]
    terms = torch.where(p == 0, 0, p * (log_p - log_q)), q * gaps, torch.minimum(q, reachable), q * (q < reachable)
    kl, reverse_kl, overlap, short = (term.sum(-1, keepdim=True) for term in terms)
    overlap = overlap.clamp(min=MIN_OVERLAP)
    share = (-MIX_RATE * overlap).exp()
    of_kl, of_tv = loss.kl + loss.lk_mix * share, loss.tv + loss.lk_mix * (1 - share)
    losses = of_kl * kl + loss.reverse_kl * reverse_kl + of_tv * (1 - overlap) - loss.lk_log * overlap.log()
    losses -= loss.ce * log_q.gather(1, labels)
    gradient = of_kl * (q - p) + loss.ce * (q - F.one_hot(chunk.labels, q.shape[1]))
    gradient += loss.reverse_kl * q * (gaps - reverse_kl) - (of_tv + loss.lk_log / overlap) * (terms[3] - q * short)
    ranks = (~(student <= student.gather(1, labels))).sum(-1)
    gradient = (gradient * chunk.weights[:, None]).to(student.dtype)
    return Scored(losses[:, 0] * chunk.weights, overlap[:, 0], ranks, gradient)


def divergence_native(kernel: NativeKernel, chunk: Chunk, loss: Loss) -> Scored:
    (num_rows, size), labels = chunk.student.shape, chunk.labels
    # The kernel takes raw pointers, so nothing below would notice a wrong input.
    shapes = [tensor.shape for tensor in chunk]
    if shapes != [(num_rows, size)] * 2 + [(size,)] + [(num_rows,)] * 3 or not ((labels >= 0) & (labels < size)).all():
        raise TypeError(f"a label is out of range, or these shapes do not go together: {shapes}")
    inputs = Chunk._make([*(tensor.float().contiguous() for tensor in chunk[:-1]), labels.long().contiguous()])
    scored = Scored.empty_for(inputs)
    terms = torch.tensor([*loss, MIX_RATE, LOG_FLOOR, MIN_OVERLAP], dtype=torch.float32)
    pointers = (tensor.data_ptr() for tensor in (terms, *inputs, *scored))
    kernel.library.divergence(*pointers, num_rows, size, torch.get_num_threads())
    return scored._replace(gradient=scored.gradient.to(chunk.student.dtype))


@functools.cache
def choose_divergence(device: torch.device) -> tuple[Divergence, KernelPath]:
    if device.type == "cpu":
        if isinstance(kernel := load_native(), str):
            return divergence_reference, KernelPath("pytorch", kernel)
        return functools.partial(divergence_native, kernel), KernelPath("native")
    if unsupported_reason := triton_unsupported_reason(lambda: _fused_agrees(device)):
        return divergence_reference, KernelPath("pytorch", unsupported_reason)
    from specalign.kernels.divergence_triton import divergence_fused

    return divergence_fused, KernelPath("triton")


def _fused_agrees(device: torch.device) -> bool:
    from specalign.kernels.divergence_triton import divergence_fused

    student, teacher = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0)).to(device)
    chunk = Chunk.plain(student, teacher, torch.ones(3, device=device), torch.arange(3, device=device))
    results = (divergence(chunk, Loss(1, 1, 1, 1, 1, 1)) for divergence in (divergence_fused, divergence_reference))
    return all(torch.allclose(a, b, atol=1e-4) for a, b in zip(*results, strict=True))

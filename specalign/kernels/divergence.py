"""From two sets of logits to KL(teacher || student), its gradient, and where the student ranks a label."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from specalign.kernels.native import NativeKernel, load_native
from specalign.kernels.path import KernelPath, triton_obstacle

# student and teacher [rows, vocabulary], weights [rows] and labels [rows] -> each row's weighted loss, the label's
# rank from 0 (last under NaN), and the gradient of the summed loss by the student's logits, in their dtype.
Divergence = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def kl_reference(student: Tensor, teacher: Tensor, weights: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    p = log_p.exp()
    losses = torch.where(p == 0, 0, p * (log_p - log_q)).sum(-1) * weights
    ranks = (~(student <= student.gather(1, labels[:, None]))).sum(-1)
    return losses, ranks, ((log_q.exp() - p) * weights[:, None]).to(student.dtype)


def kl_native(
    kernel: NativeKernel, student: Tensor, teacher: Tensor, weights: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    num_rows, size = student.shape
    # The kernel takes raw pointers, so nothing below would notice a wrong input.
    is_sound = teacher.shape == student.shape and weights.shape == labels.shape == (num_rows,)
    if not is_sound or not ((labels >= 0) & (labels < size)).all():
        raise TypeError(f"logits {student.shape} and {teacher.shape} do not go with these weights and labels")
    inputs = [*(tensor.float().contiguous() for tensor in (student, teacher, weights)), labels.long().contiguous()]
    losses, ranks, gradient = (torch.empty_like(inputs[index]) for index in (2, 3, 0))
    pointers = (tensor.data_ptr() for tensor in (*inputs, losses, ranks, gradient))
    kernel.library.divergence(*pointers, num_rows, size, torch.get_num_threads())
    return losses, ranks, gradient.to(student.dtype)


@functools.cache
def choose_divergence(device: torch.device) -> tuple[Divergence, KernelPath]:
    if device.type == "cpu":
        if isinstance(kernel := load_native(), str):
            return kl_reference, KernelPath("pytorch", kernel)
        return functools.partial(kl_native, kernel), KernelPath("native")
    if obstacle := triton_obstacle(lambda: _fused_agrees(device)):
        return kl_reference, KernelPath("pytorch", obstacle)
    from specalign.kernels.divergence_triton import kl_fused

    return kl_fused, KernelPath("triton")


def _fused_agrees(device: torch.device) -> bool:
    from specalign.kernels.divergence_triton import kl_fused

    student, teacher = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = student, teacher, torch.ones(3, device=device), torch.arange(3, device=device)
    return all(torch.allclose(*pair, atol=1e-5) for pair in zip(kl_fused(*inputs), kl_reference(*inputs), strict=True))

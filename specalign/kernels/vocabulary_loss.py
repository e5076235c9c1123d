"""KL divergence over a vocabulary, a chunk of tokens at a time.

Each chunk's gradient is taken as soon as its logits exist, so no [tokens, vocabulary] tensor is built or kept, and
nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specalign.kernels.divergence import choose_divergence


@dataclass(frozen=True)
class Projection:
    """How a student's states become logits."""

    apply: Callable[[Tensor, int], Tensor]  # states [rows, width] and their depth -> logits [rows, draft vocabulary]
    parameters: Sequence[Tensor] = ()  # what `apply` uses that needs a gradient
    token_ids: Tensor | None = None  # a reduced vocabulary: the target's id for each logit, ascending


class _KnownGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a loss."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.gradients)


def chunked_kl(
    states: Tensor,
    weights: Tensor,
    labels: Tensor,
    projection: Projection,
    teacher: Callable[[slice], Tensor],
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of KL(teacher || student) in fp32, and where each student ranks each label.

    states [depths, tokens, width] holds several students for each token, which share one computation of the
    teacher's logits; weights and the ranks are [depths, tokens]. Under a reduced vocabulary the teacher gives
    logits for that vocabulary alone, and a token whose label is outside it has no loss and the lowest rank.
    """
    columns, covered = labels, torch.ones_like(labels, dtype=torch.bool)
    if projection.token_ids is not None:
        columns = torch.searchsorted(projection.token_ids, labels).clamp(max=len(projection.token_ids) - 1)
        covered = projection.token_ids[columns] == labels
    needs_gradient, (divergence, _) = torch.is_grad_enabled(), choose_divergence(states.device)
    parameters = [parameter for parameter in projection.parameters if parameter.requires_grad]
    gradients = [torch.zeros_like(tensor) for tensor in (states, *parameters)] if needs_gradient else []
    total = torch.zeros((), device=states.device)
    ranks = torch.empty(weights.shape, dtype=torch.long, device=states.device)
    for start in range(0, states.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        with torch.no_grad():
            teacher_logits = teacher(rows)
        for depth in range(len(states)):
            chunk = states[depth, rows].detach().requires_grad_(needs_gradient)
            logits, scales = projection.apply(chunk, depth), weights[depth, rows] * covered[rows]
            losses, ranks[depth, rows], of_logits = divergence(logits.detach(), teacher_logits, scales, columns[rows])
            total += losses.sum()
            if needs_gradient:
                of_chunk, *of_parameters = torch.autograd.grad(
                    logits, [chunk, *parameters], of_logits, allow_unused=True
                )
                gradients[0][depth, rows] = of_chunk
                for gradient, part in zip(gradients[1:], of_parameters, strict=True):
                    if part is not None:
                        gradient += part
    ranks.masked_fill_(~covered, torch.iinfo(torch.int32).max)
    return (_KnownGradients.apply(total, gradients, states, *parameters) if needs_gradient else total), ranks

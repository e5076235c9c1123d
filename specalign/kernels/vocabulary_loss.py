"""KL divergence over a vocabulary, a chunk of tokens at a time.

Each chunk's gradient is taken as soon as its logits exist, so no [tokens, vocabulary] tensor is built or kept, and
nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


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
    needs_gradient = torch.is_grad_enabled()
    parameters = [parameter for parameter in projection.parameters if parameter.requires_grad]
    gradients = [torch.zeros_like(tensor) for tensor in (states, *parameters)] if needs_gradient else []
    total = torch.zeros((), device=states.device)
    ranks = torch.empty(weights.shape, dtype=torch.long, device=states.device)
    for start in range(0, states.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        with torch.no_grad():
            log_p = teacher(rows).float().log_softmax(-1).clamp(min=-1e4)
            p = log_p.exp()
            entropy = -(p * log_p).sum(-1)
        for depth in range(len(states)):
            chunk = states[depth, rows].detach().requires_grad_(needs_gradient)
            logits = projection.apply(chunk, depth).float()
            cross_entropy = -(p * logits.log_softmax(-1)).sum(-1)
            loss = ((cross_entropy - entropy) * weights[depth, rows] * covered[rows]).sum()
            if needs_gradient:
                of_chunk, *of_parameters = torch.autograd.grad(loss, [chunk, *parameters], allow_unused=True)
                gradients[0][depth, rows] = of_chunk
                for gradient, part in zip(gradients[1:], of_parameters, strict=True):
                    if part is not None:
                        gradient += part
            total += loss.detach()
            # Written so that NaN logits rank last.
            ranks[depth, rows] = (~(logits <= logits.gather(1, columns[rows, None]))).sum(-1)
    ranks.masked_fill_(~covered, torch.iinfo(torch.int32).max)
    return (_KnownGradients.apply(total, gradients, states, *parameters) if needs_gradient else total), ranks

"""A loss over a vocabulary, a chunk of tokens at a time.

Each chunk's gradient is taken as soon as its logits exist, so no [tokens, vocabulary] tensor is built or kept, and
nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.kernels.divergence import Chunk, choose_divergence
from specalign.kernels.loss import Loss

# A slice of the tokens -> the teacher's logits for the student's vocabulary, and its mass on that vocabulary.
Teacher = Callable[[slice], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Projection:
    """How a student's states become logits."""

    # states [rows, width], their depth, and `tensors` -> logits [rows, draft vocabulary]
    apply: Callable[[Tensor, int, Sequence[Tensor]], Tensor]
    tensors: Sequence[Tensor]  # all that `apply` uses and that needs a gradient
    token_ids: Tensor | None = None  # a reduced vocabulary: the target's id for each logit
    is_by_row: bool = True  # logit i comes from row i of `tensors` alone, so a part of the vocabulary can be had

    @classmethod
    def linear(
        cls, head: Any, token_ids: Tensor | None = None, then: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> "Projection":
        """One linear layer at every depth."""
        tensors = [head.weight] if head.bias is None else [head.weight, head.bias]
        return cls(lambda states, _, own: then(F.linear(states.to(own[0].dtype), *own)), tensors, token_ids)


class Scores(NamedTuple):
    loss: Tensor  # the weighted sum, in fp32
    ranks: Tensor  # [depths, tokens]: where each student ranks the label, from 0
    overlaps: Tensor  # [depths, tokens]


class _KnownGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a loss."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.gradients)


def chunked_loss(
    loss: Loss,
    states: Tensor,
    weights: Tensor,
    labels: Tensor,
    projection: Projection,
    teacher: Teacher,
    offsets: Tensor,
    chunk_size: int,
) -> Scores:
    """states [depths, tokens, width] holds several students for each token, which share the teacher's logits.

    weights are [depths, tokens], and offsets are `Chunk`'s. A token whose label is outside a reduced vocabulary has no
    loss and the lowest rank.
    """
    columns, covered = labels, torch.ones_like(labels, dtype=torch.bool)
    if projection.token_ids is not None:
        # An imported map may be in any order.
        ascending, order = projection.token_ids.sort()
        columns = order[torch.searchsorted(ascending, labels).clamp(max=len(order) - 1)]
        covered = projection.token_ids[columns] == labels
    needs_gradient, (divergence, _) = torch.is_grad_enabled(), choose_divergence(states.device)
    parameters = [tensor for tensor in projection.tensors if tensor.requires_grad]
    gradients = [torch.zeros_like(tensor) for tensor in (states, *parameters)] if needs_gradient else []
    total, overlaps = torch.zeros((), device=states.device), torch.empty_like(weights)
    ranks = torch.empty(weights.shape, dtype=torch.long, device=states.device)
    for start in range(0, states.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        with torch.no_grad():
            teacher_logits, coverage = teacher(rows)
        for depth in range(len(states)):
            own = states[depth, rows].detach().requires_grad_(needs_gradient)
            logits, scales = projection.apply(own, depth, projection.tensors), weights[depth, rows] * covered[rows]
            scored = divergence(Chunk(logits.detach(), teacher_logits, offsets, coverage, scales, columns[rows]), loss)
            total += scored.losses.sum()
            ranks[depth, rows], overlaps[depth, rows] = scored.ranks, scored.overlaps
            if needs_gradient:
                of_own, *parts = torch.autograd.grad(logits, [own, *parameters], scored.gradient, allow_unused=True)
                gradients[0][depth, rows] = of_own
                for gradient, part in zip(gradients[1:], parts, strict=True):
                    if part is not None:
                        gradient += part
    ranks.masked_fill_(~covered, torch.iinfo(torch.int32).max)
    total = _KnownGradients.apply(total, gradients, states, *parameters) if needs_gradient else total
    return Scores(total, ranks, overlaps)

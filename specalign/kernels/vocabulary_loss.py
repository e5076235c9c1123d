"""Computes a drafter's loss from its hidden states, a chunk of tokens at a time.

Each chunk's gradient is computed as soon as its logits exist. So no [tokens, vocabulary] tensor is ever built, and the
backward pass recomputes nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.kernels.candidates import CandidateCollector, Candidates
from specalign.kernels.divergence import choose_divergence
from specalign.kernels.divergence_types import Chunk
from specalign.kernels.loss import Loss

Teacher = Callable[[slice], tuple[Tensor, Tensor]]
"""For a slice of the tokens, returns the target's logits over the draft vocabulary, and its total probability there."""

# The rank of a label that is outside the draft vocabulary.
WORST_RANK = torch.iinfo(torch.int32).max


@dataclass(frozen=True)
class Projection:
    """Turns a drafter's hidden states into logits. It is the drafter's LM head, with the weights passed explicitly."""

    # Takes hidden states [rows, width], their draft depth, and `tensors`. Returns logits [rows, draft vocabulary].
    apply: Callable[[Tensor, int, Sequence[Tensor]], Tensor]
    # Every tensor that `apply` uses and that may need a gradient.
    tensors: Sequence[Tensor]
    # For a reduced draft vocabulary: the target's token id for each logit.
    token_ids: Tensor | None = None
    # Logit i depends only on row i of each tensor, so a subset of the vocabulary can be computed from those rows.
    is_by_row: bool = True

    @classmethod
    def linear(
        cls, head: Any, token_ids: Tensor | None = None, then: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> "Projection":
        """Makes a projection that applies one linear layer at every depth, and then passes the logits to `then`."""

        def apply(hidden_states: Tensor, depth: int, tensors: Sequence[Tensor]) -> Tensor:
            weight_dtype = tensors[0].dtype
            return then(F.linear(hidden_states.to(weight_dtype), *tensors))

        tensors = [head.weight] if head.bias is None else [head.weight, head.bias]
        return cls(apply, tensors, token_ids)


class Scores(NamedTuple):
    """Holds a batch's loss, and the statistics of each token at each draft depth."""

    loss: Tensor  # the weighted sum, in fp32
    ranks: Tensor  # [depths, tokens]: the label's rank in the drafter's logits, where 0 is the best
    overlaps: Tensor  # [depths, tokens]: sum(min(p, q)), the acceptance probability
    candidates: Candidates | None = None


class _PrecomputedGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a loss, so that `backward` only has to scale them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input_gradients = [gradient * grad_output for gradient in ctx.gradients]
        return None, None, *input_gradients


class _GradientAccumulator:
    """Accumulates, chunk by chunk, the gradients of the hidden states and of the projection's parameters."""

    def __init__(self, hidden_states: Tensor, projection: Projection) -> None:
        self._hidden_states = hidden_states
        self._parameters = [tensor for tensor in projection.tensors if tensor.requires_grad]
        self._hidden_gradient = torch.zeros_like(hidden_states)
        self._parameter_gradients = [torch.zeros_like(parameter) for parameter in self._parameters]

    def add(self, depth: int, rows: slice, chunk_states: Tensor, logits: Tensor, logits_gradient: Tensor) -> None:
        """Backpropagates one chunk through the projection. `chunk_states` is `hidden_states[depth, rows]`, detached."""
        states_gradient, *parameter_gradients = torch.autograd.grad(
            logits, [chunk_states, *self._parameters], logits_gradient, allow_unused=True
        )
        self._hidden_gradient[depth, rows] = states_gradient
        for total, gradient in zip(self._parameter_gradients, parameter_gradients, strict=True):
            # A parameter may be unused at this depth, as the other Medusa heads are.
            if gradient is not None:
                total += gradient

    def attach_to(self, loss: Tensor) -> Tensor:
        """Returns the loss as a tensor whose backward pass gives the accumulated gradients."""
        gradients = [self._hidden_gradient, *self._parameter_gradients]
        return _PrecomputedGradients.apply(loss, gradients, self._hidden_states, *self._parameters)


def chunked_loss(
    loss: Loss,
    states: Tensor,
    weights: Tensor,
    labels: Tensor,
    projection: Projection,
    teacher: Teacher,
    offsets: Tensor,
    chunk_size: int,
    num_candidates: int = 0,
    unreached_weight: float = 1.0,
) -> Scores:
    """Scores the drafter's hidden states against the target, `chunk_size` tokens at a time.

    `states` [depths, tokens, width] predicts each token once from every draft depth, and all depths share the target's
    logits. `weights` is [depths, tokens], `labels` is [tokens], and `offsets` is described in `Chunk`. A token whose
    label is outside a reduced vocabulary has no loss, and the worst rank. With `num_candidates`, the result has that
    many of the drafter's best tokens.

    A token's weight is multiplied by `unreached_weight` if its greedy draft is wrong at an earlier depth.
    """
    num_depths, num_tokens = states.shape[:2]
    label_columns, in_vocabulary = _find_labels(labels, projection.token_ids)
    divergence, _ = choose_divergence(states.device)
    needs_gradient = torch.is_grad_enabled()
    gradients = _GradientAccumulator(states, projection) if needs_gradient else None

    collector = None
    if num_candidates:
        shape = (num_depths, num_tokens, min(num_candidates, len(offsets)))
        collector = CandidateCollector(shape, projection.token_ids, states.device)

    total_loss = torch.zeros((), device=states.device)
    overlaps = torch.empty_like(weights)
    ranks = torch.full(weights.shape, WORST_RANK, device=states.device)
    for start in range(0, num_tokens, chunk_size):
        rows = slice(start, start + chunk_size)
        with torch.no_grad():
            teacher_logits, coverage = teacher(rows)

        for depth in range(num_depths):
            chunk_states = states[depth, rows].detach().requires_grad_(needs_gradient)
            logits = projection.apply(chunk_states, depth, projection.tensors)
            chunk_weights = weights[depth, rows] * in_vocabulary[rows]
            if depth and unreached_weight != 1:
                chunk_weights *= torch.where(_is_reached(ranks, depth, rows), 1.0, unreached_weight)

            chunk = Chunk(
                student=logits.detach(),
                teacher=teacher_logits,
                offsets=offsets,
                coverage=coverage,
                weights=chunk_weights,
                labels=label_columns[rows],
            )
            if collector is not None:
                collector.add(depth, rows, chunk)
            output = divergence(chunk, loss)

            total_loss += output.losses.sum()
            ranks[depth, rows] = torch.where(in_vocabulary[rows], output.ranks, WORST_RANK)
            overlaps[depth, rows] = output.overlaps
            if gradients is not None:
                gradients.add(depth, rows, chunk_states, logits, output.gradient)

    if gradients is not None:
        total_loss = gradients.attach_to(total_loss)
    return Scores(total_loss, ranks, overlaps, candidates=collector.candidates if collector else None)


def _is_reached(ranks: Tensor, depth: int, rows: slice) -> Tensor:
    """Marks the chunk's tokens whose draft, which predicts them at `depth`, is right at every earlier depth.

    A token's result depends only on the ranks of the tokens before it, so later chunks need not be scored yet.
    """
    num_tokens = ranks.shape[1]
    indices = torch.arange(*rows.indices(num_tokens), device=ranks.device)
    earlier_ranks = [ranks[earlier, (indices - (depth - earlier)) % num_tokens] for earlier in range(depth)]
    return (torch.stack(earlier_ranks) == 0).all(0)


def _find_labels(labels: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each label's column in the draft vocabulary, and whether it is there. If not, the column is arbitrary."""
    if token_ids is None:
        return labels, torch.ones_like(labels, dtype=torch.bool)

    # An imported drafter's token ids may be in any order.
    sorted_ids, order = token_ids.sort()
    columns = order[torch.searchsorted(sorted_ids, labels).clamp(max=len(order) - 1)]
    return columns, token_ids[columns] == labels

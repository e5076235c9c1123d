"""Samples part of the vocabulary for each training step, so that the loss needs fewer logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specalign.data.example import Example

_NUM_RESCALINGS = 40  # iterations that bring the sum of the clamped probabilities to the wanted size


def inclusion_probabilities(ranking: Tensor, size: int) -> Tensor:
    """Returns each token's probability [vocabulary] of being in a sample whose expected size is `size`.

    The first tokens of `ranking` are always in. After them the probability falls as 1 / rank.
    """
    inverse_ranks = 1 / (ranking.argsort() + 1)

    # Whatever the clamp cuts off goes to the other tokens.
    scale = 1.0
    for _ in range(_NUM_RESCALINGS):
        expected_size = float((scale * inverse_ranks).clamp(max=1).sum())
        scale *= size / expected_size
    return (scale * inverse_ranks).clamp(max=1)


def sample_vocabulary(inclusion: Tensor, rows: Sequence[Example], seed: int) -> Tensor:
    """Samples one step's vocabulary, and returns each token's log importance weight, or -inf if it is left out.

    The tokens of the step's examples are always in. With these weights, a sum over the sample estimates the sum over
    the whole vocabulary, so rare tokens can be drafted without paying for their logits in every step.
    """
    tokens_in_examples = torch.tensor([token for example in rows for token in set(example.input_ids)])
    probabilities = inclusion.index_fill(0, tokens_in_examples, 1)

    generator = torch.Generator().manual_seed(seed)
    is_sampled = torch.rand(len(probabilities), generator=generator) < probabilities
    return torch.where(is_sampled, -probabilities.log(), -torch.inf)

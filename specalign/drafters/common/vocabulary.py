"""A reduced draft vocabulary."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from specalign.target.head import TargetHead


def rank_tokens(answers: Iterable[ArrayLike], vocab_size: int) -> Tensor:
    """Every id, those that the target wrote most often first.

    Ties go to the lower id. A small corpus leaves most ids unseen, and BPE numbers common tokens first.
    """
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in answers:
        counts += torch.from_numpy(np.bincount(tokens, minlength=vocab_size))
    return counts.argsort(descending=True, stable=True)


def likeliest_tokens(ranking: Tensor, size: int | None) -> Tensor | None:
    """Ascending; None if that is all of them."""
    return None if size is None or size >= len(ranking) else ranking[:size].sort().values


def to_target_vocabulary(logits: Tensor, token_ids: Tensor | None, vocab_size: int) -> Tensor:
    """logits [rows, draft vocabulary] over the target's."""
    if token_ids is None:
        return logits
    return logits.new_full((len(logits), vocab_size), -torch.inf).index_copy_(1, token_ids, logits)


def are_distinct_ids(token_ids: Tensor, vocab_size: int) -> bool:
    in_range = not token_ids.is_floating_point() and 0 <= token_ids.min() <= token_ids.max() < vocab_size
    return bool(in_range) and len(token_ids.unique()) == len(token_ids)


def head_rows(target: TargetHead, token_ids: Tensor | None) -> Tensor:
    """The target's head for these ids, as a starting point for a drafter's own."""
    weight = target.lm_head_weight if token_ids is None else target.lm_head_weight[token_ids.to(target.device)]
    return weight.float() * target.logit_transform.scale

"""Chooses and maps a reduced draft vocabulary: the subset of the target's tokens for which a drafter has logits.

`token_ids` [draft vocabulary] holds the target's id for each of the drafter's logits. None means no reduction.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from specalign.target.head import TargetHead


def rank_tokens(answers: Iterable[ArrayLike], vocab_size: int) -> Tensor:
    """Sorts all token ids by how often they occur in the target's answers, the most frequent first.

    Ties go to the lower id. A small corpus leaves most ids unseen, and BPE numbers common tokens first.
    """
    return rank_by_count(count_tokens(answers, vocab_size))


def count_tokens(answers: Iterable[ArrayLike], vocab_size: int) -> Tensor:
    """Returns how often each token id occurs."""
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in answers:
        counts += torch.from_numpy(np.bincount(tokens, minlength=vocab_size))
    return counts


def rank_by_count(counts: Tensor) -> Tensor:
    """Returns what `rank_tokens` does, from the result of `count_tokens`."""
    return counts.argsort(descending=True, stable=True)


def likeliest_tokens(ranking: Tensor, size: int | None) -> Tensor | None:
    """Returns the first `size` ids of `ranking` in ascending order, or None if that is the whole vocabulary."""
    if size is None or size >= len(ranking):
        return None
    return ranking[:size].sort().values


def to_target_vocabulary(logits: Tensor, token_ids: Tensor | None, vocab_size: int) -> Tensor:
    """Scatters logits [rows, draft vocabulary] into [rows, vocab_size], with -inf for every other token."""
    if token_ids is None:
        return logits

    full_logits = logits.new_full((len(logits), vocab_size), -torch.inf)
    return full_logits.index_copy_(1, token_ids, logits)


def are_distinct_ids(token_ids: Tensor, vocab_size: int) -> bool:
    """Returns whether the ids are integers within the target's vocabulary, with no repeats."""
    if token_ids.is_floating_point():
        return False
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        return False
    return len(token_ids.unique()) == len(token_ids)


def head_rows(target: TargetHead, token_ids: Tensor | None) -> Tensor:
    """Returns these tokens' rows of the target's LM head, in fp32 and with its logit scale, to start a draft head."""
    weight = target.lm_head_weight
    if token_ids is not None:
        weight = weight[token_ids.to(target.device)]
    return weight.float() * target.logit_transform.scale

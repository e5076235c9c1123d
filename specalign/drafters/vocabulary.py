"""A reduced draft vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specalign.data.rows import Row
from specalign.target.model import LanguageModel


def frequent_tokens(rows: Sequence[Row], vocab_size: int, size: int | None) -> Tensor | None:
    """The `size` ids that the target wrote most often, ascending; None if that is all of them.

    Ties go to the lower id. A small corpus leaves most ids unseen, and BPE numbers common tokens first.
    """
    if size is None or size >= vocab_size:
        return None
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for row in rows:
        counts.index_add_(0, torch.tensor(row.input_ids), torch.tensor(row.loss_mask))
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def head_rows(target: LanguageModel, token_ids: Tensor | None) -> Tensor:
    """The target's head for these ids, as a starting point for a drafter's own."""
    weight = target.head_weight if token_ids is None else target.head_weight[token_ids.to(target.device)]
    return weight.float() * target.logit_transform.scale

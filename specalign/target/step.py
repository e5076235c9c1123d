"""Describes one forward pass of a batch over a `SlotCache`: where its tokens go, and what each attends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from specalign.kernels.attention_inputs import StepLayout


class Slots(NamedTuple):
    """Says which slot of the cache each row of a batch uses.

    The two hints let PyTorch's attention read less. A captured graph gets neither, since they would be fixed in it.
    """

    indices: Tensor  # [batch]
    width: int | None = None  # no entry at or past this index is in use
    first: int | None = None  # if set, the slots are consecutive and start here


class Step(NamedTuple):
    """Holds the attention layout of a pass, and the index in its slot at which each new token is cached."""

    layout: StepLayout
    entries: Tensor  # [batch, tokens]

    @property
    def positions(self) -> Tensor:
        """Returns each token's position in its sequence, [batch, tokens]."""
        return self.layout.positions


def chain_step(slots: Slots, lengths: Tensor, num_tokens: int) -> Step:
    """Describes a causal pass, in which each row appends `num_tokens` tokens to its first `lengths` entries."""
    entries = _consecutive(lengths, num_tokens)
    return _make_step(slots, lengths, positions=entries, tree_mask=None, entries=entries)


def tree_step(slots: Slots, lengths: Tensor, tree_mask: Tensor) -> Step:
    """Describes a pass over nodes of a tree, which is cached after each row's first `lengths` entries.

    `tree_mask` [batch, tokens, nodes] marks the nodes that each token attends to: its ancestors and itself. The tokens
    are the last of the nodes, and any earlier nodes are already cached.
    """
    _, num_tokens, num_nodes = tree_mask.shape
    positions = lengths[:, None] + (tree_mask.sum(-1) - 1)
    entries = _consecutive(lengths, num_tokens, skipped=num_nodes - num_tokens)
    return _make_step(slots, lengths, positions, tree_mask, entries)


def block_step(slots: Slots, lengths: Tensor, num_tokens: int) -> Step:
    """Describes a pass over consecutive tokens that attend to each other in both directions."""
    entries = _consecutive(lengths, num_tokens)
    sees_all = lengths.new_ones((len(lengths), num_tokens, num_tokens), dtype=torch.bool)
    return _make_step(slots, lengths, positions=entries, tree_mask=sees_all, entries=entries)


def _consecutive(lengths: Tensor, count: int, skipped: int = 0) -> Tensor:
    return lengths[:, None] + torch.arange(skipped, skipped + count, device=lengths.device)


def _make_step(slots: Slots, lengths: Tensor, positions: Tensor, tree_mask: Tensor | None, entries: Tensor) -> Step:
    layout = StepLayout(
        slots=slots.indices,
        lengths=lengths,
        positions=positions,
        tree_mask=tree_mask,
        width=slots.width,
        first_slot=slots.first,
    )
    return Step(layout, entries)

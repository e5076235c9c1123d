"""The inputs that every version of the attention op takes. attention.py holds the rules and the reference."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """Holds the settings of one layer's attention."""

    # Multiplies the dot product of a query and a key.
    scale: float
    # A sliding window: a query at position p sees the keys at positions above p - window.
    window: int | None = None
    # A scaled score becomes soft_cap * tanh(score / soft_cap).
    soft_cap: float | None = None
    # [heads]: one extra softmax logit for each head, which has no value, as in gpt-oss.
    sinks: Tensor | None = None


@dataclass(frozen=True, eq=False)
class StepLayout:
    """Says where the sequences of one forward pass are in the KV cache, and which entries each query sees.

    A slot holds a prefix of `lengths` entries, and then the step's entries, among which are the queries' own.

    All layers of a pass share one layout, which caches the masks that they derive from it. So every pass needs a new
    layout, and a function that is captured in a CUDA graph must create its layout itself.
    """

    # int64 [batch]: each sequence's slot.
    slots: Tensor
    # int64 [batch]: the length of each prefix, which may be 0.
    lengths: Tensor
    # int64 [batch, queries]: each query's position. Only a sliding window uses it.
    positions: Tensor
    # bool [batch, queries, step entries]: which of the step's entries each query sees. None means causal attention,
    # with one entry for each query.
    tree_mask: Tensor | None
    # An upper bound on lengths + step entries, if the host knows one.
    width: int | None = None
    # Set if the host knows that the slots are first_slot, first_slot + 1, and so on.
    first_slot: int | None = None

    _tree_masks: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)
    _biases: dict[tuple[int, int | None, int, torch.dtype], Tensor] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def num_step_entries(self) -> int:
        """The number of entries after the prefix that a query may see."""
        return self.positions.shape[1] if self.tree_mask is None else self.tree_mask.shape[2]

    def bounded_width(self, capacity: int) -> int:
        """Returns a number of entries that covers the filled part of every slot."""
        return capacity if self.width is None else min(self.width, capacity)

    def windowed_tree_mask(self, window: int | None) -> Tensor | None:
        """Returns the tree mask without the entries that are outside a sliding window.

        The entries that a query sees are its ancestors and itself, in order, so it keeps the last `window` of them.
        """
        if self.tree_mask is None or window is None or window >= self.num_step_entries:
            return self.tree_mask

        if window not in self._tree_masks:
            counts = self.tree_mask.cumsum(-1)
            distances = counts[..., -1:] - counts
            self._tree_masks[window] = self.tree_mask & (distances < window)
        return self._tree_masks[window]

    def attention_bias(self, width: int, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Returns an additive mask over a slot's first `width` entries: 0 where a query sees one, and -inf elsewhere.

        Its shape is [batch, 1, group_size * queries, width], with the queries repeated for each head of a group. The
        row of a single query is not repeated, because it broadcasts.
        """
        key = (width, window, group_size, dtype)
        if key not in self._biases:
            is_visible = self._visible_entries(width, window)
            batch_size, num_queries, _ = is_visible.shape
            repeats = 1 if num_queries == 1 else group_size

            bias = is_visible.new_full((batch_size, repeats, num_queries, width), -torch.inf, dtype=dtype)
            bias.masked_fill_(is_visible[:, None], 0.0)
            self._biases[key] = bias.view(batch_size, 1, repeats * num_queries, width)
        return self._biases[key]

    def _visible_entries(self, width: int, window: int | None) -> Tensor:
        """Returns which of a slot's first `width` entries each query sees, as bool [batch, queries, width]."""
        num_queries = self.positions.shape[1]
        entries = torch.arange(width, device=self.lengths.device)
        step_entries = entries - self.lengths[:, None, None]  # [batch, 1, width], negative in the prefix

        tree_mask = self.windowed_tree_mask(window)
        if tree_mask is None:
            queries = torch.arange(num_queries, device=entries.device)[:, None]
            is_visible = step_entries <= queries
        else:
            # One column is added for the whole prefix, and one for everything after the step's entries.
            padded_mask = torch.nn.functional.pad(tree_mask, (1, 1))
            padded_mask[..., 0].fill_(True)
            columns = (step_entries + 1).clamp(0, self.num_step_entries + 1)
            is_visible = padded_mask.gather(2, columns.expand(-1, num_queries, -1))

        if window is None:
            return is_visible

        is_visible &= (step_entries >= 0) | (entries > self.positions[..., None] - window)
        if tree_mask is None and window < num_queries:
            is_visible &= (step_entries < 0) | (step_entries > queries - window)
        return is_visible


Attention = Callable[[Tensor, Tensor, Tensor, StepLayout, AttentionOptions], Tensor]
"""A version of the attention op. Each takes and returns what `attention_reference` does."""

"""Rows and the target's features, as a drafter trains on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specalign.data.features import FeatureCache
from specalign.data.rows import Row
from specalign.target.model import FINAL, NONE, Features, LanguageModel


@dataclass(frozen=True)
class Batch:
    """Rows are padded on the right, where causal attention never looks.

    A label is a position u whose next token the target wrote; its teacher is the target's distribution at u.
    """

    input_ids: Tensor  # [batch, positions]: each row without its last token
    features: Features  # each [batch, positions, width]; FINAL is always there
    labels: Tensor  # [labels]: those next tokens
    label_rows: Tensor  # [labels]
    label_positions: Tensor  # [labels]

    def at_labels(self, states: Tensor, back: int = 0) -> Tensor:
        """states [batch, positions, width] -> [labels, width], read `back` positions before each label."""
        return states[self.label_rows, (self.label_positions - back).clamp(min=0)]

    def depth_weights(self, weights: Sequence[float]) -> Tensor:
        """[depths, labels], for a drafter whose guess at depth k (from 0) starts k + 1 positions before the label."""
        return torch.stack([(self.label_positions > depth) * weight for depth, weight in enumerate(weights)])


@torch.no_grad()
def make_batch(rows: Sequence[Row], taps: Sequence[int], target: LanguageModel, cache: FeatureCache) -> Batch:
    taps = sorted({FINAL, *taps})
    input_ids = pad_sequence([target.tensor(row.input_ids[:-1]) for row in rows], batch_first=True)
    next_ids = pad_sequence([target.tensor(row.input_ids[1:]) for row in rows], batch_first=True)
    has_label = pad_sequence([target.tensor(row.loss_mask[1:]) for row in rows], batch_first=True).bool()
    if all(cache.has(row.row_id, taps) for row in rows):
        stored = [cache.read(row.row_id, taps) for row in rows]
        length = input_ids.shape[1]
        features = {
            tap: pad_sequence([row[tap][:length] for row in stored], batch_first=True).to(
                target.device, target.placement.dtype
            )
            for tap in taps
        }
    else:
        features = target(input_ids, taps=taps, logits_at=NONE).features
    return Batch(input_ids, features, next_ids[has_label], *has_label.nonzero(as_tuple=True))

"""Logits from a final hidden state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head."""

    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits

    @classmethod
    def candidates(cls, config: Any) -> list["LogitTransform"]:
        """Each reading of the config. Some families apply the scale before the head, where it needs no repeating."""
        soft_cap = getattr(config, "final_logit_softcapping", None)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return [cls(scale, soft_cap), cls(1.0, soft_cap)]


def reduce_head(head: Any, token_ids: Tensor) -> nn.Module:
    reduced = nn.Linear(head.in_features, len(token_ids), bias=head.bias is not None, device="meta")
    reduced.load_state_dict({name: getattr(head, name)[token_ids] for name in reduced.state_dict()}, assign=True)
    return nn.Sequential(reduced).requires_grad_(False)

"""The target's embedding and LM head, which are all that a drafter needs of its weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from specalign.target.architecture import context_length
from specalign.target.logit_transform import LogitTransform, find_logit_transform
from specalign.target.placement import Placement
from specalign.target.source import ModelSource


@dataclass(frozen=True)
class _ReducedHead:
    """Holds the rows of the LM head that belong to a draft vocabulary."""

    token_ids: Tensor
    lm_head: nn.Module


class TargetHead:
    """Embeds tokens, and turns final hidden states into the target's logits. It runs no decoder layer."""

    def __init__(
        self,
        source: ModelSource,
        placement: Placement,
        config: Any,
        embedding: Any,
        lm_head: Any,
        find_transform: Callable[[], LogitTransform],
    ) -> None:
        self.source = source
        self.placement = placement
        self.device = placement.device
        self.config = config
        self.context_length = context_length(config)

        self.embedding = embedding
        self.lm_head = lm_head
        self.vocab_size: int = lm_head.out_features
        self.hidden_size: int = lm_head.in_features

        self._find_transform = find_transform
        self._reduced: _ReducedHead | None = None

    @classmethod
    def of_model(cls, model: Any, source: ModelSource, placement: Placement) -> "TargetHead":
        """Returns a head that shares its weights with a loaded transformers model."""
        return cls(
            source,
            placement,
            config=model.config.get_text_config(decoder=True),
            embedding=model.get_input_embeddings(),
            lm_head=model.get_output_embeddings(),
            find_transform=functools.partial(find_logit_transform, model, source, placement),
        )

    @property
    def embedding_weight(self) -> Tensor:
        return self.embedding.weight

    @property
    def lm_head_weight(self) -> Tensor:
        return self.lm_head.weight

    @functools.cached_property
    def logit_transform(self) -> LogitTransform:
        """The scale and soft cap after the LM head. It is found on first use, because decoding does not need it."""
        return self._find_transform()

    def raw_logits(self, final_states: Tensor) -> Tensor:
        """Applies the LM head alone, without the model's scale or soft cap."""
        return self.lm_head(final_states.to(self.placement.dtype))

    def logits(self, final_states: Tensor) -> Tensor:
        """Rebuilds the logits that the model returns, from its final hidden states."""
        return self.logit_transform(self.raw_logits(final_states))

    def logits_for(self, token_ids: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Returns `logits` restricted to these tokens. Their rows of the head are kept for the next call."""
        if token_ids is None:
            return self.logits

        if self._reduced is None or not torch.equal(self._reduced.token_ids, token_ids):
            self._reduced = _ReducedHead(token_ids, _select_rows(self.lm_head, token_ids))
            self.placement.linear.pack(self._reduced.lm_head)

        reduced_head = self._reduced.lm_head
        return lambda final_states: self.logit_transform(reduced_head(final_states.to(self.placement.dtype)))


def _select_rows(lm_head: Any, token_ids: Tensor) -> nn.Module:
    """Returns a frozen copy of the LM head that computes the logits of these tokens only."""
    reduced = nn.Linear(lm_head.in_features, len(token_ids), bias=lm_head.bias is not None, device="meta")
    rows = {name: getattr(lm_head, name)[token_ids] for name in reduced.state_dict()}
    reduced.load_state_dict(rows, assign=True)
    # Packing replaces a linear layer inside its parent, so it needs one.
    return nn.Sequential(reduced).requires_grad_(False)

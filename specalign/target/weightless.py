"""A target's shape without its weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.target.head import TargetHead
from specalign.target.loading import Placement, read_embedding
from specalign.target.logit_transform import LogitTransform
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape, skeleton
from specalign.target.source import ModelSource


class WeightlessTarget(ModelRunner):
    """A target of any size that drafters can be loaded for and draft for. It cannot run a forward pass."""

    def __init__(self, source: ModelSource) -> None:
        model = skeleton(source)
        placement = Placement.choose(source, "cpu", linear="stock", layers="stock")
        super().__init__(model, source, placement)
        self.head = _RandomHead(model, source, placement)
        self.vocab_size = self.head.vocab_size


class _RandomHead(TargetHead):
    """Has the target's embedding if that can be read alone, and a random projection onto it as the LM head."""

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        super().__init__(
            source,
            placement,
            config=model.config.get_text_config(decoder=True),
            embedding=model.get_input_embeddings(),
            lm_head=model.get_output_embeddings(),
            find_transform=LogitTransform,
        )
        self.vocab_size = head_shape(source)[0]
        generator = torch.Generator().manual_seed(0)

        rows = read_embedding(source)
        if rows is None:
            rows = torch.randn(self.vocab_size, self.embedding.embedding_dim, generator=generator)
        self.embedding.weight = nn.Parameter(rows, requires_grad=False)
        self._projection = torch.randn(rows.shape[1], self.hidden_size, generator=generator)

    def raw_logits(self, final_states: Tensor) -> Tensor:
        return F.linear(F.linear(final_states, self._projection), self.embedding_weight.float())

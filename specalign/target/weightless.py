"""Stands in for a target without loading its weights, so that an export can be checked on a small machine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.target.embeddings import read_embedding
from specalign.target.head import TargetHead
from specalign.target.logit_transform import LogitTransform
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape, skeleton
from specalign.target.source import ModelSource


class WeightlessTarget(ModelRunner):
    """Has a target's shapes, so that its drafters can be loaded and can draft. It cannot run a forward pass."""

    def __init__(self, source: ModelSource) -> None:
        model = skeleton(source)
        placement = Placement.choose(source, device="cpu", linear="stock", layers="stock")
        super().__init__(model, source, placement)

        self.head = _RandomHead(model, source, placement)
        self.vocab_size = self.head.vocab_size


class _RandomHead(TargetHead):
    """Makes logits by projecting the hidden states at random, and multiplying them with the embedding.

    The embedding is the target's if it can be read from the files alone, and is otherwise random too.
    """

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        super().__init__(
            source,
            placement,
            config=model.config.get_text_config(decoder=True),
            embedding=model.get_input_embeddings(),
            lm_head=model.get_output_embeddings(),
            find_transform=LogitTransform,  # with its defaults, this is the identity
        )
        self.vocab_size, _ = head_shape(source)
        generator = torch.Generator().manual_seed(0)

        embedding_weight = read_embedding(source)
        if embedding_weight is None:
            embedding_weight = torch.randn(self.vocab_size, self.embedding.embedding_dim, generator=generator)
        self.embedding.weight = nn.Parameter(embedding_weight, requires_grad=False)

        embedding_width = embedding_weight.shape[1]
        self._projection = torch.randn(embedding_width, self.hidden_size, generator=generator)

    def raw_logits(self, final_states: Tensor) -> Tensor:
        projected = F.linear(final_states, self._projection)
        return F.linear(projected, self.embedding_weight.float())

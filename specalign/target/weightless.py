"""A target's shape without its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.target.loading import Placement, read_embedding
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape, skeleton
from specalign.target.source import ModelSource


class WeightlessTarget(ModelRunner):
    """Has no layers, so drafters can draft for it whatever its size. Its embedding may be random, and its head is."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(skeleton(source), source, Placement.choose(source, "cpu", linear="stock", layers="stock"))
        self.vocab_size, generator = head_shape(source)[0], torch.Generator().manual_seed(0)
        embedding, rows = self.model.get_input_embeddings(), read_embedding(source)
        if rows is None:
            rows = torch.randn(self.vocab_size, embedding.embedding_dim, generator=generator)
        embedding.weight = nn.Parameter(rows, requires_grad=False)
        self._mixing = torch.randn(rows.shape[1], self.hidden_size, generator=generator)

    def logits(self, final: Tensor) -> Tensor:
        return self.head(final)

    def head(self, final: Tensor) -> Tensor:
        return F.linear(F.linear(final, self._mixing), self.embedding_weight.float())

"""A target's shape without its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.target.loading import Placement
from specalign.target.model import LanguageModel
from specalign.target.sizes import head_shape, skeleton
from specalign.target.source import ModelSource


class StandIn(LanguageModel):
    """Has a random embedding and head, and no layers. Drafters can draft for it, whatever the target's size."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(skeleton(source), source, Placement.choose(source, "cpu", linear="stock", layers="stock"))
        self.vocab_size = head_shape(source)[0]
        width = max(self.hidden_size, self.model.get_input_embeddings().embedding_dim)
        rows = torch.randn(self.vocab_size, width, generator=torch.Generator().manual_seed(0))
        for module in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            module.weight = nn.Parameter(rows[:, : module.weight.shape[1]], requires_grad=False)

    def logits(self, final: Tensor) -> Tensor:
        return F.linear(final, self.head_weight)

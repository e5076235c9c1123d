"""What the drafters have in common that run decoder layers over the target's features."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.layer_config import OWN_EMBEDDING
from specalign.drafters.common.layers import FeedForward, Rotary
from specalign.drafters.common.vocabulary import are_distinct_ids
from specalign.drafters.formats.portable import load_checked_weights, write_portable
from specalign.drafters.module import DrafterModule
from specalign.target.head import TargetHead


class HiddenStateDrafter(DrafterModule):
    """The embedding is never trained, and is the target's unless one was imported."""

    fc: nn.Linear
    input_scale: Tensor | None
    d2t: Tensor | None
    t2d: Tensor | None

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__()
        self.config, self.target, self.rotary = config, target, Rotary(config)
        # Training divides fc's inputs by their typical size; `save` folds that into the weights.
        self.register_buffer("input_scale", None, persistent=False)
        if config.get(OWN_EMBEDDING):
            self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"]).requires_grad_(False)
        full_size = config["vocab_size"]
        size = config.get("draft_vocab_size", full_size)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long) if size < full_size else None)
        self.register_buffer("t2d", torch.zeros(full_size, dtype=torch.bool) if size < full_size else None)

    def recomputable(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, FeedForward)]

    def embed(self, tokens: Tensor, like: Tensor) -> Tensor:
        weight = self.embed_tokens.weight if self.config.get(OWN_EMBEDDING) else self.target.embedding_weight
        return F.embedding(tokens, weight).to(like.dtype)

    def fuse(self, parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts, dim=-1)
        # Under autocast the product is 16-bit, and the residual stream should not be.
        if self.input_scale is not None:
            return self.fc(joined.float() / self.input_scale).float()
        return self.fc(joined)

    @property
    def token_ids(self) -> Tensor | None:
        """The target's id for each logit, under a reduced vocabulary."""
        return None if self.d2t is None else self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def set_vocabulary(self, token_ids: Tensor | None) -> None:
        if token_ids is not None:
            self.d2t = token_ids - torch.arange(len(token_ids))
            self.t2d = torch.zeros(self.config["vocab_size"], dtype=torch.bool).index_fill(0, token_ids, True)

    def has_sound_vocabulary(self) -> bool:
        token_ids, mask = self.token_ids, self.t2d
        if token_ids is None or mask is None:
            return True
        # A d2t of zeros is what a lost map leaves, and only the mask gives it away.
        return are_distinct_ids(token_ids, len(mask)) and torch.equal(token_ids.sort().values, mask.nonzero()[:, 0])

    def continue_from(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """Once `input_scale` is set."""
        assert self.input_scale is not None
        load_checked_weights(self, tensors, folder)
        self.fc.weight.mul_(self.input_scale.cpu())

    def save(self, folder: Path) -> None:
        tensors = self.state_dict()
        if self.input_scale is not None:
            tensors["fc.weight"] = tensors["fc.weight"] / self.input_scale
        write_portable(folder, self.config, tensors)


def channel_sizes(states: Tensor) -> Tensor:
    """Give it answers only: the first token of a prompt has states a thousand times the rest."""
    sizes = states.float().nan_to_num().square().mean(0).sqrt()
    return sizes.clamp(min=0.1 * float(sizes.mean()) + 1e-6)

"""The base class of drafters that run decoder layers over the target's hidden states, as EAGLE does."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.layer_config import OWN_EMBEDDING_KEY
from specalign.drafters.common.layers import Attention, DecoderLayer, FeedForward, Rotary
from specalign.drafters.common.state_regression import StateRegression
from specalign.drafters.common.vocabulary import are_distinct_ids
from specalign.drafters.common.weight_loading import load_checked_weights
from specalign.drafters.formats.portable import write_portable
from specalign.drafters.module import DrafterModule
from specalign.kernels.anchor_attention import choose_anchor_attention
from specalign.target.head import TargetHead


class HiddenStateDrafter(DrafterModule):
    """Provides the token embedding, the input projection `fc` and the draft vocabulary. A subclass adds the layers.

    The embedding is never trained. It is the target's, unless an imported drafter came with a different one.
    """

    fc: nn.Linear  # projects the concatenated inputs to the drafter's width; the subclass creates it
    input_scale: Tensor | None  # only in training: the typical size of each input of `fc`, which divides that input
    state_regression: StateRegression | None = None  # only in training

    # A few input channels of `fc` are far larger than the rest, and their small weights would round to zero.
    kept_in_bf16 = ("fc",)

    # These two exist only under a reduced vocabulary.
    d2t: Tensor | None  # [draft vocabulary]: the offset from each draft token id to the target's id
    t2d: Tensor | None  # [target vocabulary]: whether each token is in the draft vocabulary

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__()
        self.config = config
        self.target = target
        self.rotary = Rotary(config)
        self.register_buffer("input_scale", None, persistent=False)

        vocab_size = config["vocab_size"]
        if config.get(OWN_EMBEDDING_KEY):
            self.embed_tokens = nn.Embedding(vocab_size, config["hidden_size"]).requires_grad_(False)

        draft_vocab_size = config.get("draft_vocab_size", vocab_size)
        is_reduced = draft_vocab_size < vocab_size
        self.register_buffer("d2t", torch.zeros(draft_vocab_size, dtype=torch.long) if is_reduced else None)
        self.register_buffer("t2d", torch.zeros(vocab_size, dtype=torch.bool) if is_reduced else None)

    @property
    def unreached_weight(self) -> float:
        """Returns that setting in training. Validation weights nothing, so that its loss compares between settings."""
        return self.settings.unreached_weight if self.training else 1.0

    def recomputable(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, FeedForward)]

    def hidden_matrices(self) -> dict[str, nn.Parameter]:
        matrices = {"fc.weight": self.fc.get_parameter("weight")}
        for prefix, module in self.named_modules():
            if isinstance(module, Attention | FeedForward):
                matrices |= {name: weight for name, weight in module.named_parameters(prefix) if weight.ndim == 2}
        return matrices

    def compilable(self) -> list[Any]:
        methods: list[Any] = [self.fuse]
        for layer in self.modules():
            if isinstance(layer, DecoderLayer):
                methods += [layer.self_attn.queries, layer.self_attn.keys_and_values, layer.forward]
        return methods

    def describe_attention(self, dtype: torch.dtype) -> str:
        _, path = choose_anchor_attention(self.target.device, dtype, head_size=self.config["head_dim"])
        return str(path)

    def embed(self, tokens: Tensor, like: Tensor) -> Tensor:
        """Looks up the tokens' embeddings, in the dtype of `like`."""
        weight = self.embed_tokens.weight if self.config.get(OWN_EMBEDDING_KEY) else self.target.embedding_weight
        return F.embedding(tokens, weight).to(like.dtype)

    def fuse(self, parts: list[Tensor]) -> Tensor:
        """Concatenates the inputs, such as the hidden states of several layers, and projects them with `fc`."""
        joined = torch.cat(parts, dim=-1)
        if self.input_scale is None:
            return self.fc(joined)

        # Under autocast the product is 16-bit, and the residual stream should stay fp32.
        return self.fc(joined.float() / self.input_scale).float()

    @property
    def token_ids(self) -> Tensor | None:
        """Returns the target's token id for each of the drafter's logits, or None if the vocabulary is not reduced."""
        if self.d2t is None:
            return None
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def set_vocabulary(self, token_ids: Tensor | None) -> None:
        """Makes these ids of the target the draft vocabulary. None keeps the whole vocabulary."""
        if token_ids is not None:
            self.d2t = token_ids - torch.arange(len(token_ids))
            self.t2d = torch.zeros(self.config["vocab_size"], dtype=torch.bool).index_fill(0, token_ids, True)

    def has_valid_vocabulary(self) -> bool:
        token_ids = self.token_ids
        if token_ids is None or self.t2d is None:
            return True
        if not are_distinct_ids(token_ids, len(self.t2d)):
            return False

        # A d2t that was never written is all zeros. That is a valid map too, so only t2d can show that it is wrong.
        return torch.equal(token_ids.sort().values, self.t2d.nonzero()[:, 0])

    def continue_from(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """Loads the weights of a warm start, and rescales `fc` for `input_scale`, which must already be set."""
        assert self.input_scale is not None
        load_checked_weights(self, tensors, folder)
        self.fc.weight.mul_(self.input_scale.cpu())

    def save(self, folder: Path) -> None:
        """Writes the portable layout. `input_scale` is folded into `fc`, since serving engines apply no such scale."""
        tensors = self.state_dict()
        if self.input_scale is not None:
            tensors["fc.weight"] = tensors["fc.weight"] / self.input_scale
        write_portable(folder, self.config, tensors)

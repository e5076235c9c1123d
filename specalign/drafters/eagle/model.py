"""The two variants, and how they start.

Row t pairs the target's features at t with token t + 1, and guesses token t + 2. Training and drafting call the
same `forward`, and differ only in the attention that they pass to it.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.base import DrafterModule, Footprint, Setup
from specalign.drafters.eagle.config import (
    OWN_EMBEDDING,
    TAPS_KEY,
    choose_rope,
    choose_taps,
    make_config,
    require_target,
    window,
)
from specalign.drafters.eagle.layer import Attend, Block, FeedForward, Places, norm_if
from specalign.drafters.eagle.settings import Settings
from specalign.drafters.portable import fill, read_start
from specalign.drafters.vocabulary import are_distinct_ids, frequent_tokens, head_rows
from specalign.files import read_json
from specalign.target.architecture import layer_sizes
from specalign.target.model import FINAL, Features, LanguageModel
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource


class Eagle(DrafterModule):
    """What the two variants share. The embedding is never trained, and is the target's unless one was imported."""

    settings: Settings  # only while training
    fc: nn.Linear
    input_scale: Tensor | None

    def __init__(self, config: dict[str, Any], target: LanguageModel) -> None:
        super().__init__()
        self.config, self.target = config, target
        # Training divides fc's inputs by their typical size; `save` folds that into the weights.
        self.register_buffer("input_scale", None, persistent=False)
        if config.get(OWN_EMBEDDING):
            self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"]).requires_grad_(False)
        # Training's attention has no window, so its rows stay inside one.
        self.max_length = window(config) or self.max_length

    def recomputable(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, FeedForward)]

    def first_state(self, features: Features) -> Tensor:
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def head(self) -> list[nn.Module]:
        """Its own modules that `logits` runs."""
        return []

    @property
    def token_ids(self) -> Tensor | None:
        """The target's id for each logit, under a reduced vocabulary."""
        return None

    def _embed(self, tokens: Tensor, like: Tensor) -> Tensor:
        weight = self.embed_tokens.weight if self.config.get(OWN_EMBEDDING) else self.target.embedding_weight
        return F.embedding(tokens, weight).to(like.dtype)

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts, dim=-1)
        # Under autocast the product is 16-bit, and the residual stream should not be.
        if self.input_scale is not None:
            return self.fc(joined.float() / self.input_scale).float()
        return self.fc(joined)


class Eagle3(Eagle):
    d2t: Tensor | None
    t2d: Tensor | None

    def __init__(self, config: dict[str, Any], target: LanguageModel) -> None:
        super().__init__(config, target)
        self.taps = tuple(config[TAPS_KEY])
        width, size, full_size = config["hidden_size"], config["draft_vocab_size"], config["vocab_size"]
        self.fc = nn.Linear(len(self.taps) * config["target_hidden_size"], width, bias=False)
        self.input_norm = norm_if(config.get("norm_before_fc"), self.fc.in_features, config)
        self.fc_norm = nn.ModuleList(
            norm_if(config.get("fc_norm"), config["target_hidden_size"], config) for _ in self.taps
        )
        self.midlayer = Block(config, is_eagle3=True)
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, size, bias=False)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long) if size < full_size else None)
        self.register_buffer("t2d", torch.zeros(full_size, dtype=torch.bool) if size < full_size else None)

    def first_state(self, features: Features) -> Tensor:
        parts = [features[tap] for tap in self.taps]
        if self.normalises_inputs:
            parts = self.input_norm(torch.cat(parts, dim=-1).to(self.norm.weight.dtype)).chunk(len(parts), dim=-1)
            parts = [norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)]
        return self._fuse(parts)

    @property
    def normalises_inputs(self) -> bool:
        return bool(self.config.get("norm_before_fc") or self.config.get("fc_norm"))

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Places | None = None
    ) -> Tensor:
        layer, normed = self.midlayer, self.midlayer.hidden_norm(states)
        joined = torch.cat([layer.input_layernorm(self._embed(tokens, states)), normed], dim=-1)
        states = layer(normed if self.config.get("norm_before_residual") else states, joined, positions, attend, wanted)
        return self.norm(states) if self.config.get("norm_output") else states

    def head(self) -> list[nn.Module]:
        return [self.lm_head] if self.config.get("norm_output") else [self.norm, self.lm_head]

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(states if self.config.get("norm_output") else self.norm(states))

    def has_sound_vocabulary(self) -> bool:
        token_ids, mask = self.token_ids, self.t2d
        if token_ids is None or mask is None:
            return True
        # A d2t of zeros is what a lost map leaves, and only the mask gives it away.
        return are_distinct_ids(token_ids, len(mask)) and torch.equal(token_ids.sort().values, mask.nonzero()[:, 0])

    @property
    def token_ids(self) -> Tensor | None:
        return None if self.d2t is None else self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def set_vocabulary(self, token_ids: Tensor) -> None:
        self.d2t = token_ids - torch.arange(len(token_ids))
        self.t2d = torch.zeros(self.config["vocab_size"], dtype=torch.bool).index_fill(0, token_ids, True)


class Eagle1(Eagle):
    """Its output estimates the target's next final state, which the target's own head reads."""

    taps = (FINAL,)

    def __init__(self, config: dict[str, Any], target: LanguageModel) -> None:
        super().__init__(config, target)
        self.fc = nn.Linear(2 * config["hidden_size"], config["hidden_size"])
        # SGLang always has this bias and vLLM never does, so it is stored and stays zero.
        self.fc.bias.requires_grad_(False).zero_()
        self.layers = nn.ModuleList([Block(config, is_eagle3=False)])

    def first_state(self, features: Features) -> Tensor:
        return features[FINAL]

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Places | None = None
    ) -> Tensor:
        fused = self._fuse([self._embed(tokens, states), states])
        return self.layers[0](fused, fused, positions, attend, wanted)

    def logits(self, states: Tensor) -> Tensor:
        return self.target.logits(states)


def from_config(config: dict[str, Any], target: LanguageModel) -> Eagle:
    return Eagle3(config, target) if TAPS_KEY in config else Eagle1(config, target)


def prepare(settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
    choose_rope(settings, target.text_config)
    return choose_taps(settings, target.text_config)


def footprint(settings: Settings, target: ModelSource, draft: ModelSource | None) -> Footprint:
    config, is_eagle3 = target.text_config, settings.variant == "eagle3"
    width, vocab_size, sizes = config.hidden_size, config.vocab_size, layer_sizes(config, config.hidden_size)
    keys_and_values = (1 + is_eagle3) * width * sizes["head_dim"] * 2 * sizes["num_key_value_heads"]
    queries, inner = sizes["num_attention_heads"] * sizes["head_dim"], sizes["intermediate_size"]
    inputs = len(choose_taps(settings, config)) if is_eagle3 else 2
    weights = keys_and_values + (2 + is_eagle3) * width * queries + 3 * width * inner + inputs * width**2
    if is_eagle3:
        vocab_size = min(settings.vocab_size or vocab_size, vocab_size)
        weights += vocab_size * width
    num_steps = settings.unroll_steps if is_eagle3 else 1
    activations = 2 * inputs * width + num_steps * (12 * width + 6 * queries + 4 * inner)
    layouts = 2 * weights + config.vocab_size * width if is_eagle3 else weights
    return Footprint(weights, weights, weights, weights, layouts, vocab_size, activations, num_steps * 4 * inner)


def adopt(settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None) -> dict[str, Any]:
    config = read_json(start / "config.json")
    require_target(start, config, target, *head_shape(target))
    is_scaled = config["rope_parameters"]["rope_type"] != "default"
    shared = {"layers": config.get(TAPS_KEY), "rope": "target" if is_scaled else "plain"}
    if TAPS_KEY not in config:
        return shared | {"variant": "eagle1"}
    return shared | {"variant": "eagle3", "vocab_size": config["draft_vocab_size"]}


@torch.no_grad()
def build(settings: Settings, setup: Setup) -> Eagle:
    target, token_ids = setup.target, None
    if setup.start:
        config, tensors = read_start(setup.start, target.source)
    else:
        token_ids = frequent_tokens(setup.answer_tokens(), target.vocab_size, settings.vocab_size)
        config = make_config(settings, target, target.vocab_size if token_ids is None else len(token_ids))
    module = from_config(config, target)
    module.settings = settings
    sample = setup.sample(module.taps)
    # Measured on answers only: the first token of a prompt has states a thousand times the rest.
    sizes = {tap: _channel_sizes(sample.at_labels(states)) for tap, states in sample.features.items()}
    if isinstance(module, Eagle3):
        scale = torch.cat([sizes[tap] for tap in module.taps])
        module.input_scale = torch.ones_like(scale) if module.normalises_inputs else scale
    else:
        embedded = F.embedding(sample.input_ids, target.embedding_weight)
        module.input_scale = torch.cat([_channel_sizes(sample.at_labels(embedded)), sizes[FINAL]])
    if setup.start:
        fill(module, tensors, setup.start)
        module.fc.weight.mul_(module.input_scale.cpu())
    elif isinstance(module, Eagle3):
        module.lm_head.weight.copy_(head_rows(target, token_ids))
        # At the size of the target's own states, the first logits would be confident noise.
        module.norm.weight.fill_(0.2 * float(sizes[FINAL].square().mean().sqrt()))
        module.midlayer.self_attn.attend_to_self()
        if token_ids is not None:
            module.set_vocabulary(token_ids)
    return module.to(target.device)


def _channel_sizes(states: Tensor) -> Tensor:
    sizes = states.float().nan_to_num().square().mean(0).sqrt()
    return sizes.clamp(min=0.1 * float(sizes.mean()) + 1e-6)

"""The drafting layer, under the tensor names that serving engines read.

Row t pairs the target's features at t with token t + 1, and guesses token t + 2. Training and drafting call the
same `forward`, and differ only in the attention that they pass to it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.base import DrafterModule, Footprint, Setup
from specalign.drafters.eagle.config import TAPS_KEY, choose_rope, choose_taps, make_config, rotary_frequencies
from specalign.drafters.eagle.settings import Settings
from specalign.drafters.vocabulary import frequent_tokens, head_rows
from specalign.target.architecture import layer_sizes
from specalign.target.model import FINAL, Features, LanguageModel
from specalign.target.source import ModelSource

# Queries, keys and values, each [batch, heads, rows, head size] -> the attended values, shaped as the queries.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# The lines and rows whose output is read. The others only give keys and values, and skip the feed-forward.
Places = tuple[Tensor, ...]


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any], input_width: int) -> None:
        super().__init__()
        self.head_dim = config["head_dim"]
        query_width, key_width = (config[key] * self.head_dim for key in ("num_attention_heads", "num_key_value_heads"))
        self.q_proj = nn.Linear(input_width, query_width, bias=False)
        self.k_proj = nn.Linear(input_width, key_width, bias=False)
        self.v_proj = nn.Linear(input_width, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, config["hidden_size"], bias=False)
        # Not a buffer, so that casting the module leaves it in fp32.
        with torch.device("cpu"):
            self.frequencies, self.amplitude = rotary_frequencies(config)

    def forward(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        queries, keys, values = (
            projection(states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        self.frequencies = self.frequencies.to(states.device)
        # positions is [rows], or [batch, rows] when packed.
        angles = positions[..., None, :, None].float() * self.frequencies
        cos, sin = ((wave * self.amplitude).to(queries.dtype) for wave in (angles.cos(), angles.sin()))
        attended = attend(_rotate(queries, cos, sin), _rotate(keys, cos, sin), values)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    @torch.no_grad()
    def attend_to_self(self) -> None:
        """Starts with queries equal to keys. In EAGLE-3 a row's own token reaches the output only through attention."""
        keys = self.k_proj.weight.mul_(1.5).unflatten(0, (-1, self.head_dim))
        group = self.q_proj.out_features // self.k_proj.out_features
        self.q_proj.weight.copy_(keys.repeat_interleave(group, dim=0).flatten(0, 1))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], is_eagle3: bool) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        if is_eagle3:
            self.input_layernorm = nn.RMSNorm(width, eps)
            self.hidden_norm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, 2 * width if is_eagle3 else width)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = FeedForward(width, config["intermediate_size"])

    def forward(
        self, residual: Tensor, attention_input: Tensor, positions: Tensor, attend: Attend, wanted: Places | None
    ) -> Tensor:
        states = residual + self.self_attn(attention_input, positions, attend)
        if wanted is None:
            return states + self.mlp(self.post_attention_layernorm(states))
        change = self.mlp(self.post_attention_layernorm(states[wanted]))
        return states.index_put(wanted, states[wanted] + change)


class Eagle(DrafterModule):
    """What the two variants share. The embedding is the target's, and is neither trained nor stored."""

    settings: Settings  # only while training
    fc: nn.Linear
    input_scale: Tensor | None

    def __init__(self, config: dict[str, Any], target: LanguageModel) -> None:
        super().__init__()
        self.config, self.target = config, target
        # Training divides fc's inputs by their typical size; `save` folds that into the weights.
        self.register_buffer("input_scale", None, persistent=False)

    def recomputable(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, FeedForward)]

    def first_state(self, features: Features) -> Tensor:
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def token_ids(self) -> Tensor | None:
        """The target's id for each logit, under a reduced vocabulary."""
        return None

    def _embed(self, tokens: Tensor, like: Tensor) -> Tensor:
        return F.embedding(tokens, self.target.embedding_weight).to(like.dtype)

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
        self.midlayer = Block(config, is_eagle3=True)
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, size, bias=False)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long) if size < full_size else None)
        self.register_buffer("t2d", torch.zeros(full_size, dtype=torch.bool) if size < full_size else None)

    def first_state(self, features: Features) -> Tensor:
        return self._fuse([features[tap] for tap in self.taps])

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Places | None = None
    ) -> Tensor:
        layer = self.midlayer
        joined = torch.cat([layer.input_layernorm(self._embed(tokens, states)), layer.hidden_norm(states)], dim=-1)
        return layer(states, joined, positions, attend, wanted)

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(self.norm(states))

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
    return Footprint(weights, weights, weights, weights, vocab_size, activations, num_steps * 4 * inner)


@torch.no_grad()
def build(settings: Settings, setup: Setup) -> Eagle:
    target = setup.target
    token_ids = frequent_tokens(setup.answer_tokens(), target.vocab_size, settings.vocab_size)
    module = from_config(
        make_config(settings, target, target.vocab_size if token_ids is None else len(token_ids)), target
    )
    module.settings = settings
    sample = setup.sample(module.taps)
    # Measured on answers only: the first token of a prompt has states a thousand times the rest.
    sizes = {tap: _channel_sizes(sample.at_labels(states)) for tap, states in sample.features.items()}
    if isinstance(module, Eagle3):
        module.input_scale = torch.cat([sizes[tap] for tap in module.taps])
        module.lm_head.weight.copy_(head_rows(target, token_ids))
        # At the size of the target's own states, the first logits would be confident noise.
        module.norm.weight.fill_(0.2 * float(sizes[FINAL].square().mean().sqrt()))
        module.midlayer.self_attn.attend_to_self()
        if token_ids is not None:
            module.set_vocabulary(token_ids)
    else:
        embedded = F.embedding(sample.input_ids, target.embedding_weight)
        module.input_scale = torch.cat([_channel_sizes(sample.at_labels(embedded)), sizes[FINAL]])
    return module.to(target.device)


def _channel_sizes(states: Tensor) -> Tensor:
    sizes = states.float().nan_to_num().square().mean(0).sqrt()
    return sizes.clamp(min=0.1 * float(sizes.mean()) + 1e-6)

"""The block drafter, and how it starts.

A block is the anchor and some mask tokens. It sees itself in both directions, and the target's features before the
anchor. Training and drafting call the same `forward`, and differ only in the attention that they pass to it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.drafters.common import priors
from specalign.drafters.common.hidden_state_drafter import HiddenStateDrafter, channel_sizes
from specalign.drafters.common.layer_config import choose_rope, chosen_sizes, layer_settings, like_target
from specalign.drafters.common.layers import KeysAndValues, Layer
from specalign.drafters.common.vocabulary import likeliest_tokens
from specalign.drafters.formats.portable import read_warm_start
from specalign.drafters.methods.dspark import confidence
from specalign.drafters.methods.dspark.config import (
    CALIBRATION,
    aux_layer_ids_of,
    choose_aux_layer_ids,
    chosen_keys,
    num_drafts,
    require_target,
)
from specalign.drafters.methods.dspark.settings import Settings
from specalign.drafters.module import BuildContext, MemoryEstimate
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.files import read_json

# A layer's index, the blocks' queries, and the keys and values of the context and of the blocks -> the attended values.
Attend = Callable[[int, Tensor, KeysAndValues, KeysAndValues], Tensor]


class MarkovHead(nn.Module):
    """A low-rank table of what the token before adds to each logit."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        size, rank = config["vocab_size"], config["markov_rank"]
        self.markov_w1 = nn.Embedding(size, rank)
        self.markov_w2 = nn.Linear(rank, config.get("draft_vocab_size", size), bias=False)


class DSpark(HiddenStateDrafter):
    """Its head is frozen: the target's own, or under a reduced vocabulary some rows of that."""

    settings: Settings
    may_be_zero = ("markov_head.markov_w2", "confidence_head")

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        self.aux_layer_ids, self.num_drafts, width = aux_layer_ids_of(config), num_drafts(config), config["hidden_size"]
        self.fc = nn.Linear(len(self.aux_layer_ids) * width, width, bias=False)
        self.hidden_norm, self.norm = (nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2))
        self.layers: Any = nn.ModuleList(Layer(config, ("input_layernorm",)) for _ in config["layer_types"])
        self.lm_head = None if self.d2t is None else nn.Linear(width, len(self.d2t), bias=False).requires_grad_(False)
        self.markov_head = MarkovHead(config) if config.get("markov_rank") else None
        self.confidence_head: Any = None
        if config.get("enable_confidence_head"):
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + config["markov_rank"], 1)})

    def forward(
        self, hidden_states: list[Tensor], context_positions: Tensor, anchors: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """Features [columns, width] at each tap, and anchors [blocks] -> the head's input [blocks, drafts, width]."""
        context, size = self.hidden_norm(self.fuse(hidden_states)), self.config["block_size"]
        states = self.embed(F.pad(anchors[:, None], (0, size - 1), value=self.config["mask_token_id"]), context)
        rotation = self.rotary(positions[:, None] + torch.arange(size, device=positions.device))
        context_rotation = self.rotary(context_positions)
        for index, layer in enumerate(self.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(states)
            entries = attention.keys_and_values(context, context_rotation), attention.keys_and_values(normed, rotation)
            states = layer(states, attend(index, attention.queries(normed, rotation), *entries))
        return self.norm(states[:, -self.num_drafts :])

    def base_logits(self, states: Tensor) -> Tensor:
        """Before the Markov head. Engines use the target's head without its scale or cap, so this does too."""
        return self.lm_head(states) if self.lm_head else self.target.raw_logits(states)

    def with_previous(self, states: Tensor, previous: Tensor) -> Tensor:
        """What `projection` and the confidence head read: each state beside the token before its guess."""
        return torch.cat([states, self.markov_head.markov_w1(previous)], dim=-1) if self.markov_head else states

    def projection(self) -> Projection:
        base = Projection.linear(self.lm_head or self.target.lm_head, self.token_ids)
        if not self.markov_head:
            return base

        def apply(joined: Tensor, depth: int, tensors: Sequence[Tensor]) -> Tensor:
            states, previous = joined.split([self.config["hidden_size"], self.config["markov_rank"]], dim=-1)
            return base.apply(states, depth, tensors[1:]) + F.linear(previous, tensors[0])

        return Projection(apply, [self.markov_head.markov_w2.weight, *base.tensors], self.token_ids)

    def calibrate(self, calibration_data: Tensor) -> None:
        self.config[CALIBRATION] = confidence.calibrate(calibration_data)


def prepare(settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
    choose_rope("dspark", settings.rope, target.text_config)
    require(
        head_shape(target)[1] == target.text_config.hidden_size,
        f"DSpark needs a target whose head is as wide as its layers, and that of {target.name} is not. Train eagle.",
    )
    return choose_aux_layer_ids(settings, target.text_config)


def memory_estimate(settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
    config = target.text_config
    width, sizes = config.hidden_size, chosen_sizes(settings, config, config.hidden_size)
    vocab_size = min(settings.vocab_size or config.vocab_size, config.vocab_size)
    queries, keys = (sizes[key] * sizes["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    inputs, inner = len(choose_aux_layer_ids(settings, config)) * width, sizes["intermediate_size"]
    trained = inputs * width + settings.num_layers * width * (2 * queries + 2 * keys + 3 * inner)
    trained += (settings.variant == "dspark") * settings.markov_rank * (config.vocab_size + vocab_size)
    total = trained + (vocab_size < config.vocab_size) * vocab_size * width
    num_slots = settings.num_layers * settings.block_size
    activations = 2 * inputs + num_slots * (8 * width + 6 * queries + 6 * keys + 4 * inner)
    return MemoryEstimate(trained, total, total, total, 2 * total, vocab_size, activations, num_slots * 4 * inner)


def adopt(settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None) -> dict[str, Any]:
    config = read_json(start / "config.json")
    require_target(start, config, target, *head_shape(target))
    return {
        "variant": "dspark" if config.get("markov_rank") else "dflash",
        "block_size": config["block_size"],
        "num_layers": config["num_hidden_layers"],
        "layers": list(aux_layer_ids_of(config)),
        "vocab_size": config.get("draft_vocab_size"),
        "markov_rank": config.get("markov_rank") or settings.markov_rank,
    } | layer_settings(config)


@torch.no_grad()
def build(settings: Settings, setup: BuildContext) -> DSpark:
    target, token_ids = setup.target, likeliest_tokens(setup.ranking, settings.vocab_size)
    if setup.start:
        config, tensors = read_warm_start(setup.start, target.source)
    else:
        config = like_target("dspark", settings, target)
        config |= chosen_keys(settings, target.config, _mask_token(target, setup.ranking))
        config |= {} if token_ids is None else {"draft_vocab_size": len(token_ids)}
    module = DSpark(config, target)
    module.settings, sample = settings, setup.sample(module.aux_layer_ids)
    module.input_scale = torch.cat(
        [channel_sizes(sample.at_labels(sample.hidden_states[layer_id])) for layer_id in module.aux_layer_ids]
    )
    if setup.start:
        module.continue_from(tensors, setup.start)
        return module.to(target.device)
    module.set_vocabulary(token_ids)
    if module.lm_head and token_ids is not None:
        module.lm_head.weight.copy_(target.lm_head_weight[token_ids.to(target.device)])
    if settings.init == "fitted":
        with target.device:
            _fit_start(module.to(target.device), sample, setup.ranking)
    return module.to(target.device)


def _mask_token(target: TargetHead, ranking: Tensor) -> int:
    """The rarest with a real embedding. Llama 3's reserved tokens are zero, and would make every slot alike."""
    sizes = target.embedding_weight[: len(target.source.tokenizer)].norm(dim=1).float().cpu()
    known = ranking[ranking < len(sizes)]
    return int(known[sizes[known] >= sizes.median() / 2][-1])


def _fit_start(module: DSpark, sample: Batch, ranking: Tensor) -> None:
    tokens, hidden_states = priors.text_of(sample)
    codes = priors.TokenCodes(module.target, ranking, tokens)
    priors.pass_hidden_states(module.fc, len(module.aux_layer_ids))
    context = priors.unit(module.fuse([hidden_states[layer_id] for layer_id in module.aux_layer_ids]))
    module.norm.weight.copy_(
        priors.head_norm(context, hidden_states[FINAL_LAYER_ID]) * module.target.logit_transform.scale
    )
    slots = codes.embed(F.pad(tokens, (0, len(tokens)), value=module.config["mask_token_id"]))
    priors.read_nearest(module.layers[0].self_attn, context, slots)
    if markov := module.markov_head:
        every_token = torch.arange(module.config["vocab_size"]).split(4096)
        coder = codes.coder(module.config["markov_rank"])
        markov.markov_w1.weight.copy_(torch.cat([codes.embed(ids) @ coder.T for ids in every_token]))
        markov.markov_w2.weight.zero_()

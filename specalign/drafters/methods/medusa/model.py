"""The heads, under vLLM's tensor names. Head k (from 0) reads the final state at t and guesses token t + k + 2."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.drafters.common.vocabulary import are_distinct_ids, head_rows, likeliest_tokens
from specalign.drafters.formats.portable import (
    load_checked_weights,
    read_warm_start,
    require_target_shape,
    serving_dtype,
)
from specalign.drafters.methods.medusa.settings import Settings
from specalign.drafters.module import BuildContext, DrafterModule, MemoryEstimate
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json

NUM_RANKS = 10  # a tree takes at most this many guesses from a head
_SOFTENING = 0.4  # the target's head starts out sure of the wrong token, which takes long to unlearn


class ResidualBlock(nn.Module):
    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(num_layers))

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers:
            states = states + F.silu(layer(states))
        return states


class Medusa(DrafterModule):
    aux_layer_ids = (FINAL_LAYER_ID,)
    token_map: Tensor | None
    may_be_zero = ("blocks.",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        width, num_heads, size = config["hidden_size"], config["num_heads"], config["truncated_vocab_size"]
        self.blocks = nn.ModuleList(ResidualBlock(width, config["num_hidden_layers"]) for _ in range(num_heads))
        if config["original_lm_head"]:
            self.lm_head = nn.Linear(width, size, bias=False).requires_grad_(False)
        else:
            self.lm_heads = nn.ModuleList(nn.Linear(width, size, bias=False) for _ in range(num_heads))
        self.register_buffer("token_map", torch.zeros(size, dtype=torch.long) if size < config["vocab_size"] else None)

    def projections(self) -> list[Any]:
        return [self.lm_head] * len(self.blocks) if self.config["original_lm_head"] else list(self.lm_heads)

    def logits(self, final: Tensor, num_heads: int) -> Tensor:
        """One final state [1, width] -> [heads, draft vocabulary]."""
        states = [block(final) for block in list(self.blocks)[:num_heads]]
        if self.config["original_lm_head"]:
            return self.lm_head(torch.cat(states))
        return torch.cat([head(state) for head, state in zip(self.lm_heads, states, strict=False)])

    def has_sound_vocabulary(self) -> bool:
        return self.token_map is None or are_distinct_ids(self.token_map, self.config["vocab_size"])

    def recomputable(self) -> nn.ModuleList:
        return self.blocks

    def calibrate(self, ranks: Tensor) -> None:
        hits = ranks[..., None] == torch.arange(NUM_RANKS, device=ranks.device)
        # A little smoothing keeps a rank that never hit on few rows from being worth exactly nothing.
        prior = 1 / torch.arange(2, NUM_RANKS + 2, device=ranks.device) ** 2
        self.config["head_accuracies"] = ((hits.sum(1) + prior) / (ranks.shape[1] + 1)).tolist()


def prepare(settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
    return Medusa.aux_layer_ids


def memory_estimate(settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
    config, num_heads = target.text_config, settings.num_heads
    width, vocab_size = config.hidden_size, min(settings.vocab_size or config.vocab_size, config.vocab_size)
    blocks = num_heads * settings.num_layers * width * (width + 1)
    total = blocks + vocab_size * width * (num_heads if settings.own_projections else 1)
    inside = 2 * num_heads * settings.num_layers * width
    trained = total if settings.own_projections else blocks
    layouts = (1 + settings.own_projections) * (blocks + num_heads * config.vocab_size * width)
    return MemoryEstimate(trained, total, total, total, layouts, vocab_size, inside + 3 * num_heads * width, inside)


def make_config(
    target: TargetHead, draft_vocab_size: int, num_heads: int, num_layers: int, own_projections: bool
) -> dict[str, Any]:
    return {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "truncated_vocab_size": draft_vocab_size,
        "num_heads": num_heads,
        "num_hidden_layers": num_layers,
        "medusa_fc_bias": True,
        "original_lm_head": not own_projections,
        "dtype": serving_dtype(target.source),
    }


def require_target(folder: Path, config: dict[str, Any], vocab_size: int, width: int) -> None:
    actual = {"hidden_size": width, "vocab_size": vocab_size}
    require_target_shape(folder, {key: config[key] for key in actual}, actual)


def adopt(settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None) -> dict[str, Any]:
    config = read_json(start / "config.json")
    require_target(start, config, *head_shape(target))
    return {
        "num_heads": config["num_heads"],
        "num_layers": config["num_hidden_layers"],
        "own_projections": not config["original_lm_head"],
        "vocab_size": config["truncated_vocab_size"],
    }


@torch.no_grad()
def build(settings: Settings, setup: BuildContext) -> Medusa:
    target = setup.target
    if setup.start:
        config, tensors = read_warm_start(setup.start, target.source)
        module = Medusa(config)
        load_checked_weights(module, tensors, setup.start)
    else:
        token_ids = likeliest_tokens(setup.ranking, settings.vocab_size)
        head = _SOFTENING * head_rows(target, token_ids)
        module = Medusa(
            make_config(target, len(head), settings.num_heads, settings.num_layers, settings.own_projections)
        )
        module.token_map = token_ids
        for parameter in module.blocks.parameters():
            parameter.zero_()
        for projection in module.projections():
            projection.get_parameter("weight").copy_(head)
    module.settings = settings
    return module.to(target.device)

"""Defines Medusa, in which several decoding heads predict the next few tokens in parallel.

Each head is a residual block and an LM head on the target's final hidden state, and predicts one position further than
the head before. The target stays frozen, as in Medusa-1. No head sees another's token, so a draft is a fixed tree over
the heads' top candidates. Its shape comes from each head's accuracy at each rank, measured on the validation examples.
"""

from pathlib import Path
from typing import Any

import torch

from specalign.data.batches import Batch
from specalign.decoding.proposer import Proposer
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import scaling
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.common.weight_loading import load_for_drafting
from specalign.drafters.formats.portable import PortableWeights, write_portable
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.method import PortableMethod
from specalign.drafters.methods.medusa.config import require_matching_target
from specalign.drafters.methods.medusa.initialisation import initialise_drafter
from specalign.drafters.methods.medusa.loss import heads_loss
from specalign.drafters.methods.medusa.memory import count_weights_and_activations
from specalign.drafters.methods.medusa.model import Medusa
from specalign.drafters.methods.medusa.proposer import MedusaProposer
from specalign.drafters.methods.medusa.published import convert_published
from specalign.drafters.methods.medusa.serving import support_by_engine, write_engine_layouts
from specalign.drafters.methods.medusa.settings import Settings
from specalign.engines.registry import SupportByEngine
from specalign.target.head import TargetHead
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json


class MedusaMethod(PortableMethod[Settings, Medusa]):
    """Trains, loads and exports Medusa heads."""

    budget_rank = 4
    data_exponent = 0.25  # measured as the default was; heads that see no context gain less from data

    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        return Medusa.aux_layer_ids

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return count_weights_and_activations(settings, target.text_config)

    def settings_for_data(self, settings: Settings, target: ModelSource, num_tokens: float) -> dict[str, Any]:
        return {
            "learning_rate": scaling.learning_rate_for(settings.learning_rate, target),
            "vocab_size": scaling.draft_vocab_size_for(num_tokens),
            "own_projections": num_tokens >= scaling.LARGE_CORPUS,
        }

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        config = read_json(start / "config.json")
        vocab_size, hidden_size = head_shape(target)
        require_matching_target(start, config, vocab_size=vocab_size, hidden_size=hidden_size)

        return {
            "num_heads": config["num_heads"],
            "num_layers": config["num_hidden_layers"],
            "own_projections": not config["original_lm_head"],
            "vocab_size": config["truncated_vocab_size"],
        }

    def build(self, settings: Settings, context: BuildContext) -> Medusa:
        return initialise_drafter(settings, context)

    def loss(self, module: Medusa, batch: Batch, context: LossContext) -> LossOutput:
        return heads_loss(module, batch, context)

    def save(self, module: Medusa, folder: Path) -> None:
        write_portable(folder, module.config, module.state_dict())

    def make_proposer(self, weights: PortableWeights, folder: Path, target: ModelRunner) -> Proposer:
        config, tensors = weights
        require_matching_target(folder, config, vocab_size=target.vocab_size, hidden_size=target.head.hidden_size)

        with torch.device("meta"):
            module = Medusa(config)
        load_for_drafting(module, tensors, folder, target)
        return MedusaProposer(module, target)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        return write_engine_layouts(folder, target)

    def planned_config(self, settings: Settings, target: ModelSource) -> dict[str, Any]:
        return {"num_heads": settings.num_heads}

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return support_by_engine(config)

    def recognises_published(self, folder: Path, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "medusa" or "medusa_num_heads" in config

    def read_published(self, folder: Path, config: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
        return [convert_published(folder, config, target)]

"""Defines DSpark, DFlash and DFlash 2, which draft a whole block of tokens in one forward pass.

A block is the anchor (the newest token) followed by mask tokens. A few decoder layers run over it with bidirectional
attention. The target's fused hidden states before the anchor are injected into every layer as further keys and values.
The embedding and the LM head are the target's. That much is DFlash.

DSpark adds two small heads. The Markov head corrects each slot's logits for the token drafted just before it, which
the parallel pass could not see. The confidence head predicts each drafted token's acceptance probability.

DFlash 2 adds two other things to DFlash. Convolutions in each layer mix a slot with the slots before it. A selector
rescores each slot's best tokens for the token drafted just before it.
"""

from pathlib import Path
from typing import Any

import torch

from specalign.data.batches import Batch
from specalign.decoding.proposer import Proposer
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import scaling
from specalign.drafters.common.layer_config import choose_rope, layer_settings
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.common.weight_loading import load_for_drafting
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.method import PortableMethod
from specalign.drafters.methods.dspark.config import (
    aux_layer_ids_of,
    block_keys_from_settings,
    choose_aux_layer_ids,
    choose_dflash2_sizes,
    dflash2_sizes,
    require_matching_target,
    variant_of,
)
from specalign.drafters.methods.dspark.initialisation import initialise_drafter
from specalign.drafters.methods.dspark.loss import block_loss
from specalign.drafters.methods.dspark.memory import count_weights_and_activations
from specalign.drafters.methods.dspark.model import DSpark
from specalign.drafters.methods.dspark.proposer import BlockProposer
from specalign.drafters.methods.dspark.published import convert_published
from specalign.drafters.methods.dspark.serving import support_by_engine, write_engine_layouts
from specalign.drafters.methods.dspark.settings import Settings
from specalign.engines.registry import SupportByEngine
from specalign.target.head import TargetHead
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.errors import require
from specalign.utils.files import read_json

_PUBLISHED_CLASS_SUFFIXES = ("DSparkModel", "DSparkDraftModel", "DFlashDraftModel", "DFlash2DraftModel")


class DSparkMethod(PortableMethod[Settings, DSpark]):
    """Trains, loads and exports DSpark, DFlash and DFlash 2 drafters."""

    supports_muon = True
    budget_rank = 3

    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        _, lm_head_input_size = head_shape(target)
        require(
            lm_head_input_size == target.text_config.hidden_size,
            f"DSpark needs a target whose head is as wide as its layers, and that of {target.name} is not. "
            "Train eagle.",
        )
        if settings.variant == "dflash2":
            choose_dflash2_sizes(settings, target.text_config)
        return choose_aux_layer_ids(settings, target.text_config)

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return count_weights_and_activations(settings, target.text_config)

    def settings_for_data(self, settings: Settings, target: ModelSource, num_tokens: float) -> dict[str, Any]:
        chosen = {"learning_rate": scaling.learning_rate_for(settings.learning_rate, target)}
        if num_tokens >= scaling.LARGE_CORPUS:
            chosen |= {"block_size": 7, "num_layers": 5, "markov_rank": 256}
        return chosen | scaling.layer_settings_for(target, num_tokens)

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        config = read_json(start / "config.json")
        vocab_size, hidden_size = head_shape(target)
        require_matching_target(start, config, target, vocab_size=vocab_size, hidden_size=hidden_size)

        variant = variant_of(config)
        if settings.variant == "dflash2" and variant != "dflash2":
            require(
                variant == "dflash" and "draft_vocab_size" not in config,
                f"Only a DFlash with the whole vocabulary can become a DFlash 2, and {start} is not one. "
                "Leave dspark.variant unset.",
            )
            variant = "dflash2"

        return {
            "variant": variant,
            **dflash2_sizes(config),
            "block_size": config["block_size"],
            "num_layers": config["num_hidden_layers"],
            "layers": list(aux_layer_ids_of(config)),
            "vocab_size": config.get("draft_vocab_size"),
            "markov_rank": config.get("markov_rank") or settings.markov_rank,
            **layer_settings(config),
        }

    def build(self, settings: Settings, context: BuildContext) -> DSpark:
        return initialise_drafter(settings, context)

    def loss(self, module: DSpark, batch: Batch, context: LossContext) -> LossOutput:
        return block_loss(module, batch, context)

    def save(self, module: DSpark, folder: Path) -> None:
        module.save(folder)

    def make_proposer(self, weights: PortableWeights, folder: Path, target: ModelRunner) -> Proposer:
        config, tensors = weights
        require_matching_target(
            folder, config, target.source, vocab_size=target.vocab_size, hidden_size=target.head.hidden_size
        )

        with torch.device("meta"):
            module = DSpark(config, target.head)
        load_for_drafting(module, tensors, folder, target)
        return BlockProposer(module, target)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        # Engines must be asked for a whole block, whatever `draft_length` is.
        return write_engine_layouts(folder, target)

    def planned_config(self, settings: Settings, target: ModelSource) -> dict[str, Any]:
        target_config = target.text_config
        config = {
            "hidden_act": "silu",
            "rope_parameters": choose_rope(settings.rope, target_config),
            # The mask token is chosen when training starts, and no engine's support depends on it.
            **block_keys_from_settings(settings, target_config, mask_token_id=0),
        }
        if settings.vocab_size and settings.vocab_size < target_config.vocab_size:
            config["draft_vocab_size"] = settings.vocab_size
        return config

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return support_by_engine(config, target)

    def recognises_published(self, folder: Path, config: dict[str, Any]) -> bool:
        if "speculators_model_type" in config:
            return config["speculators_model_type"] in ("dspark", "dflash", "dflash2")

        class_names = config.get("architectures") or []
        return any(name.endswith(_PUBLISHED_CLASS_SUFFIXES) for name in class_names)

    def read_published(self, folder: Path, config: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
        return [convert_published(folder, config, target)]

"""Defines EAGLE, in which one decoder layer drafts autoregressively from the target's hidden states.

EAGLE-3 fuses the hidden states of a low, a middle and a high layer of the target into one (feature fusion). The layer
reads that state with the next token's embedding, and an LM head over a smaller draft vocabulary predicts the token
after. Deeper in a draft the target's states do not exist yet, so the layer reads its own output in their place.
Training simulates those steps (the training-time test).

EAGLE-1 reads only the target's final hidden state, learns to predict the next one (feature regression), and uses the
target's LM head. Both variants draft a chain or EAGLE-2's dynamic tree.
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
from specalign.drafters.formats.published import tensor_names
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.method import PortableMethod
from specalign.drafters.methods.eagle.config import (
    AUX_LAYER_IDS_KEY,
    TRAINABLE_NORM_FLAGS,
    choose_aux_layer_ids,
    enabled_norm_flags,
    is_eagle3,
    require_matching_target,
)
from specalign.drafters.methods.eagle.initialisation import initialise_drafter
from specalign.drafters.methods.eagle.loss import eagle1_loss, eagle3_loss
from specalign.drafters.methods.eagle.memory import count_weights_and_activations
from specalign.drafters.methods.eagle.model import Eagle, Eagle3, module_from_config
from specalign.drafters.methods.eagle.proposer import EagleProposer
from specalign.drafters.methods.eagle.published import convert_published
from specalign.drafters.methods.eagle.serving import support_by_engine, write_engine_layouts
from specalign.drafters.methods.eagle.settings import Settings
from specalign.engines.registry import SupportByEngine
from specalign.target.head import TargetHead
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json


class EagleMethod(PortableMethod[Settings, Eagle]):
    """Trains, loads and exports EAGLE-3 and EAGLE-1 drafters."""

    supports_muon = True
    budget_rank = 1

    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        return choose_aux_layer_ids(settings, target.text_config)

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return count_weights_and_activations(settings, target.text_config)

    def settings_for_data(self, settings: Settings, target: ModelSource, num_tokens: float) -> dict[str, Any]:
        chosen = {"learning_rate": scaling.learning_rate_for(settings.learning_rate, target)}
        chosen |= scaling.layer_settings_for(target, num_tokens)
        if settings.variant == "eagle1":
            return chosen

        is_large = num_tokens >= scaling.LARGE_CORPUS
        return chosen | {
            "vocab_size": scaling.draft_vocab_size_for(num_tokens),
            "unroll_steps": 2 if num_tokens < scaling.SMALL_CORPUS else 5 if is_large else 3,
            "train_head": is_large,
        }

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        config = read_json(start / "config.json")
        vocab_size, hidden_size = head_shape(target)
        require_matching_target(start, config, target, vocab_size=vocab_size, hidden_size=hidden_size)

        fixed: dict[str, Any] = {"layers": config.get(AUX_LAYER_IDS_KEY), **layer_settings(config)}
        for flag in TRAINABLE_NORM_FLAGS:
            fixed[flag] = bool(config.get(flag))

        if is_eagle3(config):
            return fixed | {"variant": "eagle3", "vocab_size": config["draft_vocab_size"]}
        return fixed | {"variant": "eagle1"}

    def build(self, settings: Settings, context: BuildContext) -> Eagle:
        return initialise_drafter(settings, context)

    def loss(self, module: Eagle, batch: Batch, context: LossContext) -> LossOutput:
        if isinstance(module, Eagle3):
            return eagle3_loss(module, batch, context)
        return eagle1_loss(module, batch, context)

    def save(self, module: Eagle, folder: Path) -> None:
        module.save(folder)

    def make_proposer(self, weights: PortableWeights, folder: Path, target: ModelRunner) -> Proposer:
        config, tensors = weights
        require_matching_target(
            folder, config, target.source, vocab_size=target.vocab_size, hidden_size=target.head.hidden_size
        )

        with torch.device("meta"):
            module = module_from_config(config, target.head)
        load_for_drafting(module, tensors, folder, target)
        return EagleProposer(module, target)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        return write_engine_layouts(folder, target, draft_length)

    def planned_config(self, settings: Settings, target: ModelSource) -> dict[str, Any]:
        config = {
            "model_type": "llama",
            "hidden_act": "silu",
            "rope_parameters": choose_rope(settings.rope, target.text_config),
            **enabled_norm_flags(settings),
        }
        if settings.variant == "eagle3":
            config[AUX_LAYER_IDS_KEY] = choose_aux_layer_ids(settings, target.text_config)
        return config

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return support_by_engine(config, target)

    def recognises_published(self, folder: Path, config: dict[str, Any]) -> bool:
        if "speculators_model_type" in config:
            return config["speculators_model_type"] == "eagle3"
        if config.get("model_type") not in ("llama", "qwen2", "qwen3", "mistral"):
            return False
        if "draft_vocab_size" in config or "Eagle" in str(config.get("architectures")):
            return True

        # EAGLE-1's config looks like that of any one-layer model, so only its `fc` tensor identifies it. A pickle's
        # tensors cannot be listed here. It is taken for EAGLE-1, since a plain model is never read from a pickle.
        if config.get("num_hidden_layers") != 1:
            return False
        names = tensor_names(folder)
        return not names or "fc.weight" in names

    def read_published(self, folder: Path, config: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
        return convert_published(folder, config, target)

"""Defines distillation, which aligns a small draft model with the target for classic speculative decoding.

The draft model is the student and the target is the teacher. The student learns the teacher's next-token distribution
on answers that the teacher wrote, through a LoRA adapter. The last steps can be on-policy, as in DistillSpec: the
student samples the answers, and the teacher scores them.

A checkpoint holds only the adapter. The export is the merged model, which engines load like any other.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from specalign.data.batches import Batch
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import scaling
from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.methods.distill.config import BASE_FILE, adapter_folder, require_known_modules
from specalign.drafters.methods.distill.export import export_merged_model, save_adapter
from specalign.drafters.methods.distill.initialisation import initialise_drafter
from specalign.drafters.methods.distill.loading import load_for_decoding
from specalign.drafters.methods.distill.loss import distillation_loss
from specalign.drafters.methods.distill.memory import count_weights_and_activations
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.serving import support_by_engine, write_engine_layouts
from specalign.drafters.methods.distill.settings import Settings
from specalign.engines.registry import SupportByEngine
from specalign.target.layer_kinds import require_rewindable
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require
from specalign.utils.files import read_json


class DistillMethod(DraftModelMethod[Settings, LoraDraft]):
    """Trains a LoRA adapter on a draft model, and loads and exports the merged model."""

    budget_rank = 2

    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        if draft is None:
            raise UserError("distill needs a small model to train. Set draft.model, or draft.num_layers to make one.")

        require(
            draft.adapter is None,
            f"The draft {draft.name} is an adapter, and a new one cannot be stacked on it. "
            "Merge it into its base first.",
        )
        require(not draft.is_quantised, f"The draft {draft.name} is quantised, so an adapter cannot be merged into it.")
        require_rewindable(draft.name, draft.config)
        VocabularyAlignment.between(target, draft, target.text_config.vocab_size)  # raises if the tokenizers differ
        require_known_modules(settings, draft)

        return ()  # a draft model reads none of the target's hidden states

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        assert draft is not None  # `prepare` has checked
        return count_weights_and_activations(settings, draft, vocab_size=target.text_config.vocab_size)

    def settings_for_data(self, settings: Settings, target: ModelSource, num_tokens: float) -> dict[str, Any]:
        return {"learning_rate": scaling.learning_rate_for(settings.learning_rate, target)}

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        folder = adapter_folder(start)
        base = read_json(folder / BASE_FILE)
        lora_config = read_json(folder / "adapter_config.json")

        if draft is None or _has_other_weights(draft, base["fingerprint"]):
            raise UserError(f"{start} is an adapter for {base['model']}. Give that model, unchanged, as draft.model.")

        vocab_size, _ = head_shape(target)
        alignment = VocabularyAlignment.between(target, draft, vocab_size)
        require(
            base["alignment"] == asdict(alignment),
            f"{start} was trained for a target with another vocabulary. Start from the draft itself.",
        )
        return {
            "rank": lora_config["r"],
            "alpha": lora_config["lora_alpha"],
            "modules": sorted(lora_config["target_modules"]),
        }

    def build(self, settings: Settings, context: BuildContext) -> LoraDraft:
        return initialise_drafter(settings, context)

    def loss(self, module: LoraDraft, batch: Batch, context: LossContext) -> LossOutput:
        return distillation_loss(module, batch, context)

    def save(self, module: LoraDraft, folder: Path) -> None:
        save_adapter(module, folder)

    def load_draft_model(self, folder: Path, target: ModelSource, vocab_size: int, placement: Placement) -> ModelRunner:
        return load_for_decoding(folder, target, vocab_size, placement)

    def export(self, checkpoint: Path, folder: Path, target: ModelSource) -> None:
        export_merged_model(checkpoint, folder, target)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        return write_engine_layouts(folder, target)

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return support_by_engine(config, target)


def _has_other_weights(draft: ModelSource, fingerprint: str) -> bool:
    """Returns whether the draft model's weights differ from the fingerprint. `stage=plan` has none to compare."""
    has_weights = any(draft.folder.glob("*.safetensors"))
    return has_weights and draft.fingerprint != fingerprint

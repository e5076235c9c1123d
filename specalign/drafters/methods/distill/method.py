"""The `Method` of Distill."""

from pathlib import Path
from typing import Any

from specalign.data.batches import Batch
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.methods.distill import export, loading, model, objective, serving
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.settings import Settings
from specalign.drafters.module import BuildContext, LossOutput, MemoryEstimate
from specalign.engines.registry import SupportByEngine
from specalign.target.loading import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


class DistillMethod(DraftModelMethod[Settings, LoraDraft]):
    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        return model.prepare(settings, target, draft)

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return model.memory_estimate(settings, target, draft)

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        return model.adopt(settings, start, target, draft)

    def build(self, settings: Settings, context: BuildContext) -> LoraDraft:
        return model.build(settings, context)

    def loss(self, module: LoraDraft, batch: Batch, context: LossContext) -> LossOutput:
        return objective.objective(module, batch, context)

    def save(self, module: LoraDraft, folder: Path) -> None:
        export.save(module, folder)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        return serving.write_layouts(folder, target, draft_length)

    def planned_config(self, settings: Settings, target: ModelSource) -> dict[str, Any]:
        return serving.outline(settings, target)

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return serving.routes(config, target)

    def export(self, checkpoint: Path, folder: Path, target: ModelSource) -> None:
        export.export(checkpoint, folder, target)

    def load_draft_model(self, folder: Path, target: ModelSource, vocab_size: int, placement: Placement) -> ModelRunner:
        return loading.load_draft(folder, target, vocab_size, placement)

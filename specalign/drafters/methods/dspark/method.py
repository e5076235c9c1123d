"""The `Method` of DSpark."""

from pathlib import Path
from typing import Any

from specalign.data.batches import Batch
from specalign.decoding.draft import Proposer
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.method import PortableMethod
from specalign.drafters.methods.dspark import model, objective, proposer, published, serving
from specalign.drafters.methods.dspark.model import DSpark
from specalign.drafters.methods.dspark.settings import Settings
from specalign.drafters.module import BuildContext, LossOutput, MemoryEstimate
from specalign.engines.registry import SupportByEngine
from specalign.target.head import TargetHead
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


class DSparkMethod(PortableMethod[Settings, DSpark]):
    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        return model.prepare(settings, target, draft)

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return model.memory_estimate(settings, target, draft)

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        return model.adopt(settings, start, target, draft)

    def build(self, settings: Settings, context: BuildContext) -> DSpark:
        return model.build(settings, context)

    def loss(self, module: DSpark, batch: Batch, context: LossContext) -> LossOutput:
        return objective.objective(module, batch, context)

    def save(self, module: DSpark, folder: Path) -> None:
        module.save(folder)

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        return serving.write_layouts(folder, target, draft_length)

    def planned_config(self, settings: Settings, target: ModelSource) -> dict[str, Any]:
        return serving.outline(settings, target)

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return serving.routes(config, target)

    def make_proposer(self, weights: PortableWeights, folder: Path, target: ModelRunner) -> Proposer:
        return proposer.from_weights(weights, folder, target)

    def recognises_published(self, folder: Path, config: dict[str, Any]) -> bool:
        return published.recognises(folder, config)

    def read_published(self, folder: Path, config: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
        return published.read(folder, config, target)

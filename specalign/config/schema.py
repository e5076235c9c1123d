"""The typed config. The defaults are in conf/, and docs/configuration.md explains them; nothing here imports torch."""

import re
from dataclasses import dataclass, make_dataclass

from specalign.data.settings import DatasetSpec, DataSettings, FileSettings
from specalign.decoding.shapes import DraftShape
from specalign.drafters.registry import method_names, settings_class
from specalign.drafters.settings import MethodSettings
from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.engines.settings import EngineSettings, ServerSettings
from specalign.target.settings import TargetSettings
from specalign.training.settings import TrainSettings
from specalign.utils.errors import require, require_choice, require_positive


@dataclass
class PlanSettings:
    gpus: int | None
    gpu_memory_gb: float

    def check(self, section: str) -> None:
        require_positive(section, self, "gpus", "gpu_memory_gb")


@dataclass
class SourceSettings:
    model: str | None
    revision: str | None


@dataclass
class DraftSettings(SourceSettings):
    layers: list[int] | None
    num_layers: int | None
    quantise: bool

    @property
    def is_derived(self) -> bool:
        return self.layers is not None or bool(self.num_layers or self.quantise)

    def check(self, section: str) -> None:
        require_positive(section, self, "num_layers")
        require(self.layers is None or not self.num_layers, f"Give {section}.layers or {section}.num_layers, not both.")


@dataclass
class ExportSettings:
    step: int | None
    push_to: str | None
    private: bool

    def check(self, section: str) -> None:
        require(
            self.push_to is None or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.push_to),
            f"{section}.push_to must be a Hub id such as ORG/NAME, not {self.push_to}.",
        )


@dataclass
class CorpusSettings:
    path: str | None
    feature_cache_gb: float


@dataclass
class SamplingSettings:
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def check(self, section: str) -> None:
        require_positive(section, self, "max_new_tokens", "top_k", "top_p")
        require(self.temperature >= 0, f"{section}.temperature must be 0 or more, not {self.temperature}.")
        require((self.top_p or 1) <= 1, f"{section}.top_p must be at most 1, not {self.top_p}.")


@dataclass
class GenerateSettings(SamplingSettings):
    batch_size: int
    server: ServerSettings

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "batch_size")
        self.server.check(f"{section}.server")


@dataclass
class EvalSettings(SamplingSettings, FileSettings):
    max_rows: int | None
    chain_length: int
    shapes: list[str]
    batch_sizes: list[int]
    context_lengths: list[int]
    selection_rows: int
    max_loaded: int
    timed: bool
    replay: bool
    audit_prompts: int
    audit_tokens: int
    server: EngineSettings

    @property
    def reading(self) -> DatasetSpec | None:
        return DatasetSpec((self.source("eval", self.path),), max_skipped=self.max_skipped) if self.path else None

    def check(self, section: str) -> None:
        super().check(section)
        self.check_files(section)
        counts = "max_rows", "chain_length", "selection_rows", "max_loaded", "audit_prompts", "audit_tokens"
        require_positive(section, self, *counts)
        require(
            not (self.replay and self.temperature),
            f"{section}.replay needs {section}.temperature=0: a sampled answer depends on who drafts it.",
        )
        for shape in self.shapes:
            DraftShape.parse(shape)
        for key in ("batch_sizes", "context_lengths"):
            require(min(getattr(self, key), default=1) >= 1, f"Each of {section}.{key} must be 1 or more.")
            require(self.timed or not getattr(self, key), f"{section}.{key} sweeps speed, so it needs {section}.timed.")
        self.server.check(f"{section}.server")


@dataclass
class Config:
    stage: str
    run_dir: str
    seed: int
    name: str | None
    methods: list[str] | None
    overwrite: bool
    serve: str
    tracker: str
    track_exports: bool
    max_requeues: int
    target: TargetSettings
    draft: DraftSettings
    imported: SourceSettings
    plan: PlanSettings
    corpus: CorpusSettings
    data: DataSettings
    generate: GenerateSettings
    train: TrainSettings
    eval: EvalSettings
    export: ExportSettings

    def method(self, name: str) -> MethodSettings:
        return getattr(self, name)

    def check(self) -> None:
        stages = ["all", "generate", *method_names(), "import", "evaluate", "export", "plan", "download"]
        require_choice("stage", self.stage, stages)
        require_choice("serve", self.serve, [OWN_DECODER, *ENGINES])
        self._check_stage_settings()
        require(
            not self.draft.quantise or self.serve in (OWN_DECODER, "llamacpp"),
            f"serve={self.serve} would run the draft of draft.quantise in 16 bits. Set draft.quantise=false, or give "
            "a checkpoint that is quantised for that engine as draft.model.",
        )
        require_choice("tracker", self.tracker, ["wandb", "none"])
        require(self.tracker == "wandb" or not self.track_exports, "track_exports needs tracker=wandb.")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require(self.corpus.feature_cache_gb >= 0, "corpus.feature_cache_gb must be 0 or more.")
        for method in self.methods or ():
            require_choice("methods", method, method_names())
        require(
            self.name is None or (re.fullmatch(r"\w[\w.+=-]*", self.name) and self.name not in ("plain", "lookup")),
            f"name={self.name} cannot name a drafter. Use letters, digits, '.', '-' and '_', but not plain or lookup.",
        )
        for section in ("target", "draft", "plan", "data", "generate", "train", "eval", "export", *method_names()):
            getattr(self, section).check(section)

    def _check_stage_settings(self) -> None:
        """No other stage would act on these."""
        require(self.stage != "import" or self.imported.model, "stage=import needs imported.model.")
        for key, is_set, stages in (
            ("imported.model", self.imported.model, ("import", "download")),
            ("eval.server.url", self.eval.server.url, ("evaluate",)),
            ("export.step", self.export.step is not None, ("export",)),
            ("export.push_to", self.export.push_to, ("export",)),
        ):
            require(not is_set or self.stage in stages, f"{key} is for stage={stages[0]}, not stage={self.stage}.")


def full_schema() -> type[Config]:
    """`Config`, with one section for each method."""
    return make_dataclass("Settings", [(name, settings_class(name)) for name in method_names()], bases=(Config,))

"""The typed config. Defaults and their explanations are in conf/; nothing here imports torch."""

import re
from dataclasses import dataclass, make_dataclass

from specalign.decoding.settings import ServerSettings
from specalign.decoding.shapes import DraftShape
from specalign.drafters.registry import method_names, settings_class
from specalign.drafters.settings import MethodSettings
from specalign.errors import require, require_choice, require_positive
from specalign.files import bundled
from specalign.training.settings import TrainSettings


@dataclass
class TargetSettings:
    model: str | None
    revision: str | None
    device: str
    dtype: str
    linear_kernel: str
    layer_kernel: str
    shard: bool | None
    trust_remote_code: bool


@dataclass
class PlanSettings:
    gpus: int | None
    gpu_memory_gb: float

    def check(self, section: str) -> None:
        require_positive(section, self, "gpus", "gpu_memory_gb")


@dataclass
class DraftSettings:
    model: str | None
    revision: str | None


@dataclass
class CorpusSettings:
    path: str | None
    feature_cache_gb: float


@dataclass
class DataSettings:
    path: str | None
    subset: str | None
    split: str
    max_rows: int | None
    held_out_fraction: float
    max_held_out: int

    @property
    def location(self) -> str:
        return self.path or str(bundled("data") / "prompts.jsonl")

    def check(self, section: str) -> None:
        require_positive(section, self, "max_rows", "max_held_out")
        require(0 < self.held_out_fraction < 0.5, f"{section}.held_out_fraction must be above 0 and below 0.5.")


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
class EvalSettings(SamplingSettings):
    path: str | None
    subset: str | None
    split: str
    max_rows: int | None
    chain_length: int
    shapes: list[str]
    selection_rows: int
    max_loaded: int
    timed: bool
    replay: bool

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "max_rows", "chain_length", "selection_rows", "max_loaded")
        require(
            not (self.replay and self.temperature),
            f"{section}.replay needs {section}.temperature=0: a sampled answer depends on who drafts it.",
        )
        for shape in self.shapes:
            DraftShape.parse(shape)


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
    plan: PlanSettings
    corpus: CorpusSettings
    data: DataSettings
    generate: GenerateSettings
    train: TrainSettings
    eval: EvalSettings

    def method(self, name: str) -> MethodSettings:
        return getattr(self, name)

    def check(self) -> None:
        require_choice(
            "stage", self.stage, ["all", "generate", *method_names(), "evaluate", "export", "plan", "download"]
        )
        require_choice("serve", self.serve, ["specalign"])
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
        for section in ("plan", "data", "generate", "train", "eval", *method_names()):
            getattr(self, section).check(section)


def full_schema() -> type[Config]:
    """`Config`, with one section for each method."""
    return make_dataclass("Settings", [(name, settings_class(name)) for name in method_names()], bases=(Config,))

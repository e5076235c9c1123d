"""Defines and checks the config. The defaults are in conf/, and docs/configuration.md explains every key."""

import functools
import re
from dataclasses import asdict, dataclass, make_dataclass
from typing import Any

from specalign.config.gpus import DEFAULT_GPU, GPU_MODELS
from specalign.config.stage_table import StageSpec, stage_table
from specalign.data.settings import DatasetSpec, DataSettings, FileSettings
from specalign.decoding.shapes import DraftShape
from specalign.drafters.registry import method_names, settings_class
from specalign.drafters.settings import MethodSettings
from specalign.engines.registry import ENGINES, OWN_DECODER
from specalign.engines.settings import EngineSettings, ServerSettings, VllmSettings
from specalign.target.settings import TargetSettings
from specalign.training.settings import TrainSettings
from specalign.utils.durations import parse_duration
from specalign.utils.errors import require, require_choice, require_positive
from specalign.utils.nested import flatten

_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_DRAFTER_NAME = r"\w[\w.+=-]*"
_BASELINE_NAMES = ("plain", "lookup")  # the report uses these for plain decoding and prompt lookup
_AUTO_LENGTH_OFFSETS = (-1, 2)  # from `eval.chain_length`
_MAX_SEED = 2**32 - 1  # NumPy's limit


@dataclass
class PlanSettings:
    """Describes the GPUs that `stage=plan` estimates for. With `gpus` and `gpu` unset, it is this machine."""

    gpus: int | None
    gpu: str | None  # a key of `GPU_MODELS`
    measure: bool | None  # whether short trials are timed here; None decides by the target's size
    gpu_memory_gb: float

    @property
    def names_gpus(self) -> bool:
        return bool(self.gpus or self.gpu)

    def check(self, section: str) -> None:
        require_positive(section, self, "gpus", "gpu_memory_gb")
        require_choice(f"{section}.gpu", self.gpu or DEFAULT_GPU, GPU_MODELS)
        require(
            not (self.measure and self.names_gpus),
            f"{section}.measure times this machine, so it cannot be combined with {section}.gpus or {section}.gpu.",
        )


@dataclass
class SourceSettings:
    """Names a model by a Hub id and revision, or by a folder."""

    model: str | None
    revision: str | None


@dataclass
class DraftSettings(SourceSettings):
    """Names the draft model, or says how to derive one from `model` or from the target."""

    layers: list[int] | None
    num_layers: int | None
    quantise: bool
    compress: bool | None  # for every drafter in specalign's decoder; None decides by `serve`

    @property
    def is_derived(self) -> bool:
        """Whether the draft model is made by dropping layers or by quantising."""
        return self.layers is not None or bool(self.num_layers) or self.quantise

    def check(self, section: str) -> None:
        require_positive(section, self, "num_layers")
        require(self.layers is None or not self.num_layers, f"Give {section}.layers or {section}.num_layers, not both.")


@dataclass
class ExportSettings:
    """Says which checkpoint is exported, and where on the Hub it is pushed."""

    step: int | None
    push_to: str | None
    private: bool

    def check(self, section: str) -> None:
        require(
            self.push_to is None or re.fullmatch(_HUB_ID, self.push_to),
            f"{section}.push_to must be a Hub id such as ORG/NAME, not {self.push_to}.",
        )


@dataclass
class CorpusSettings:
    """Says where the corpus is, and how much disk its cached hidden states may take."""

    path: str | None
    feature_cache_gb: float


@dataclass
class SamplingSettings:
    """Says how the target's answers are sampled."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def check(self, section: str) -> None:
        require_positive(section, self, "max_new_tokens", "top_k", "top_p")
        require(self.temperature >= 0, f"{section}.temperature must be 0 or more, not {self.temperature}.")
        require(self.top_p is None or self.top_p <= 1, f"{section}.top_p must be at most 1, not {self.top_p}.")


@dataclass
class GenerateSettings(SamplingSettings):
    """Says how the answers of the corpus are generated."""

    batch_size: int | None  # None chooses it from the device
    server: ServerSettings

    def check(self, section: str) -> None:
        super().check(section)
        require_positive(section, self, "batch_size")
        self.server.check(f"{section}.server")


@dataclass
class EvalSettings(SamplingSettings, FileSettings):
    """Says what `stage=evaluate` measures, and on which prompts."""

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
    def dataset_spec(self) -> DatasetSpec | None:
        """The data set that `eval.path` names, or None if evaluation uses the test split of the corpus."""
        if not self.path:
            return None
        source = self.source("eval", self.path)
        return DatasetSpec((source,), max_skipped=self.max_skipped)

    def check(self, section: str) -> None:
        super().check(section)
        self.check_files(section)
        require_positive(
            section, self, "max_rows", "chain_length", "selection_rows", "max_loaded", "audit_prompts", "audit_tokens"
        )
        require(
            not (self.replay and self.temperature),
            f"{section}.replay needs {section}.temperature=0: a sampled answer depends on who drafts it.",
        )

        for shape in self.shapes:
            DraftShape.parse(shape)
        self._check_sweep(f"{section}.batch_sizes", self.batch_sizes, section)
        self._check_sweep(f"{section}.context_lengths", self.context_lengths, section)
        self.server.check(f"{section}.server")

    def _check_sweep(self, key: str, values: list[int], section: str) -> None:
        require(all(value >= 1 for value in values), f"Each of {key} must be 1 or more.")
        require(self.timed or not values, f"{key} sweeps speed, so it needs {section}.timed.")


@dataclass
class Config:
    """Holds every setting of one command. `full_schema` adds a section for each method."""

    stage: str
    run_dir: str
    seed: int
    name: str | None
    name_by: list[str]
    budget: str | None
    methods: list[str] | None
    overwrite: bool
    serve: str
    tracker: str
    track_exports: bool
    max_requeues: int
    target: TargetSettings
    vllm: VllmSettings
    draft: DraftSettings
    imported: SourceSettings
    plan: PlanSettings
    corpus: CorpusSettings
    data: DataSettings
    generate: GenerateSettings
    train: TrainSettings
    eval: EvalSettings
    export: ExportSettings

    @property
    def stage_spec(self) -> StageSpec:
        """What this command's stage needs and makes."""
        return stage_table()[self.stage]

    @property
    def chosen_methods(self) -> list[str]:
        """The methods of `methods`, or every method if it is unset."""
        return method_names() if self.methods is None else self.methods

    @property
    def evaluates_in_vllm(self) -> bool:
        """Whether evaluation starts vLLM with each export. A server that already runs cannot be given one."""
        return self.target.runs_in_vllm and not self.vllm.url and not self.eval.server.url

    @property
    def serves_in_engine(self) -> bool:
        return self.serve != OWN_DECODER

    @property
    def compresses_drafters(self) -> bool:
        """Resolves `draft.compress`. An engine runs the stored weights, so figures that stand for it need those too."""
        if self.draft.compress is not None:
            return self.draft.compress
        return not (self.serves_in_engine or self.evaluates_in_vllm or self.eval.server.url)

    @property
    def evaluation_shapes(self) -> list[DraftShape]:
        """The chain of `eval.chain_length`, and then the shapes of `eval.shapes` that apply to this run.

        An engine has no adaptive shape, so `auto` stands there for a shorter and a longer chain.
        """
        settings = self.eval
        is_for_engine = self.serves_in_engine or self.evaluates_in_vllm
        shapes = [DraftShape.chain(settings.chain_length)]
        for shape in map(DraftShape.parse, settings.shapes):
            if shape.has_constant_size or (settings.timed and not is_for_engine):
                shapes.append(shape)
            elif shape.is_adaptive and settings.timed:
                shapes += [DraftShape.chain(max(1, settings.chain_length + offset)) for offset in _AUTO_LENGTH_OFFSETS]
        return list(dict.fromkeys(shapes))

    @property
    def budget_seconds(self) -> float | None:
        return None if self.budget is None else parse_duration("budget", self.budget)

    def get(self, key: str) -> Any:
        """Returns the setting with this dotted key."""
        return functools.reduce(getattr, key.split("."), self)

    def set(self, key: str, value: Any) -> None:
        section, _, name = key.rpartition(".")
        setattr(self.get(section) if section else self, name, value)

    def method(self, name: str) -> MethodSettings:
        """Returns a method's section of the config."""
        return getattr(self, name)

    def check(self) -> None:
        """Raises `UserError` for any mistake that shows without reading a model or a data set."""
        require_choice("stage", self.stage, stage_table())
        require_choice("serve", self.serve, [OWN_DECODER, *ENGINES])
        self._check_special_settings()
        require(
            not self.draft.quantise or self.serve in (OWN_DECODER, "llamacpp"),
            f"serve={self.serve} would run the draft of draft.quantise in 16 bits. Set draft.quantise=false, or give "
            "a checkpoint that is quantised for that engine as draft.model.",
        )

        require_choice("tracker", self.tracker, ["wandb", "none"])
        require(self.tracker == "wandb" or not self.track_exports, "track_exports needs tracker=wandb.")
        require(0 <= self.seed <= _MAX_SEED, f"seed must be from 0 to {_MAX_SEED}, not {self.seed}.")
        require(self.corpus.feature_cache_gb >= 0, "corpus.feature_cache_gb must be 0 or more.")

        for method in self.methods or ():
            require_choice("methods", method, method_names())
        for key in self.name_by:
            require(
                ".template_kwargs" in key or key in flatten(asdict(self)), f"name_by has {key}, which is no setting."
            )
        if self.name is not None:
            require(
                re.fullmatch(_DRAFTER_NAME, self.name) and self.name not in _BASELINE_NAMES,
                f"name={self.name} cannot name a drafter. Use letters, digits, '.', '-' and '_', but not plain or "
                "lookup.",
            )

        require(self.target.runs_in_vllm or not self.vllm.url, "vllm.url needs target.engine=vllm.")
        sections = ["target", "vllm", "draft", "plan", "data", "generate", "train", "eval", "export", *method_names()]
        for section in sections:
            getattr(self, section).check(section)

    def _check_special_settings(self) -> None:
        """Refuses a setting that this stage would silently ignore."""
        require(self.stage != "import" or self.imported.model, "stage=import needs imported.model.")

        is_set = {
            "imported.model": bool(self.imported.model),
            "eval.server.url": bool(self.eval.server.url),
            "export.step": self.export.step is not None,
            "export.push_to": bool(self.export.push_to),
            "budget": self.budget_seconds is not None,
        }
        for key in is_set:
            stages = [name for name, spec in stage_table().items() if key in spec.special_settings]
            require(not is_set[key] or self.stage in stages, f"{key} is for stage={stages[0]}, not stage={self.stage}.")


def full_schema() -> type[Config]:
    """Returns a subclass of `Config` that has one more section for each method."""
    method_sections = [(name, settings_class(name)) for name in method_names()]
    return make_dataclass("Settings", method_sections, bases=(Config,))

"""report.json: its dataclasses, its reader and its writer. The field names are the keys of that file."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from specalign.data.manifest import ReadSummary, SplitCounts
from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.evaluation.audit import Audit
from specalign.evaluation.profiling import RoundMilliseconds
from specalign.evaluation.report.forecast import Forecast
from specalign.evaluation.report.refresh import Refresh
from specalign.evaluation.report.variants import Variant
from specalign.evaluation.results import DrafterWithShape, Result, SweepResult, Verdict
from specalign.evaluation.samples import Sample
from specalign.target.identity import ModelIdentity
from specalign.utils.files import read_versioned, write_json
from specalign.utils.serialization import from_json

FORMAT_VERSION = 1

AdviceKind = Literal["more_data", "more_prompts", "costly_draft", "low_acceptance", "beyond_trained_length"]


@dataclass(frozen=True)
class Advice:
    """One thing to try next."""

    kind: AdviceKind  # for programs
    text: str  # for people


@dataclass(frozen=True, kw_only=True)
class Recommendation(DrafterWithShape):
    """The drafter and shape that were chosen on the validation prompts, with their speedup on the evaluation ones."""

    backend: str  # the decoder that measured this speedup
    speedup: float | None
    speedup_interval: list[float] | None
    verdict: Verdict | None
    deploy: bool  # it is clearly faster, and the audit passed
    serve_command: str = ""
    serve_note: str = ""  # what must be done before that command


@dataclass(frozen=True)
class PromptId:
    """Identifies an evaluation prompt."""

    row_id: int
    category: str


@dataclass(frozen=True, kw_only=True)
class DataSummary(ReadSummary):
    """The sizes of the corpus's splits, and what became of the rows of the prompt files."""

    splits: dict[str, SplitCounts]
    synthetic_rows: int = 0  # whose prompts the target wrote
    model_written: str | None = None  # a sentence on those, and on the bundled prompts


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What is known before measuring. A report is reused only if all of it is unchanged."""

    serve: str
    target: ModelIdentity
    draft: ModelIdentity | None
    corpus: str | None  # its id
    checkpoints: list[CheckpointManifest]
    settings: dict[str, Any]  # the config's `eval` section, and the seed
    prompts: list[PromptId]
    hardware: dict[str, Any]
    untimed_because: str | None  # a clause for people, or None if speed is measured
    dtype: str
    software: dict[str, str]

    @property
    def is_timed(self) -> bool:
        return self.untimed_because is None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"checkpoints": [manifest.to_json() for manifest in self.checkpoints]}


@dataclass(frozen=True, kw_only=True)
class Report(Conditions):
    """Everything that `stage=evaluate` measured and concluded."""

    recommendation: Recommendation | None
    advice: list[Advice] = field(default_factory=list)

    # Plain decoding comes first. The results of `eval.server` come last, and its drafting server's last of all.
    results: list[Result]
    validation_results: list[Result]  # the recommendation is chosen on these
    sweep_results: list[SweepResult] = field(default_factory=list)

    forecasts: list[Forecast] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)
    refresh: Refresh | None = None  # only where a trained drafter was measured on prompts from outside its corpus

    # All three are of the same drafter and shape, which the audit names.
    audit: Audit
    round_milliseconds: RoundMilliseconds | None
    samples: list[Sample]

    data: DataSummary | None
    num_seen_prompts: int  # prompts of eval.path that were left out, since the drafters have seen them
    kernel_path: dict[str, str]
    definitions: dict[str, str]
    inputs: str  # a digest of the conditions, the prompts' tokens and the kernels

    @property
    def backend(self) -> str:
        """The decoder in which the drafters were compared: specalign's or, under `target.engine=vllm`, vLLM."""
        return self.results[0].backend

    @property
    def compared_results(self) -> list[Result]:
        """The results of `backend`, without those of the server at `eval.server.url`."""
        return [result for result in self.results if result.backend == self.backend]

    @classmethod
    def from_json(cls, data: dict[str, Any], where: object) -> "Report":
        report = from_json(cls, data, where)
        # A manifest's own reader also migrates its older format.
        checkpoints = [CheckpointManifest.from_json(manifest, where) for manifest in data["checkpoints"]]
        return replace(report, checkpoints=checkpoints)

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        data["results"] = [result.to_json() for result in self.results]
        data["validation_results"] = [result.to_json() for result in self.validation_results]

        # For whoever opens the file, the recommendation comes first.
        return {"format_version": FORMAT_VERSION, "recommendation": data.pop("recommendation")} | data


def read_report_json(path: Path) -> dict[str, Any] | None:
    """Returns a report exactly as it is stored, or None if there is none. A newer format is refused."""
    return read_versioned(path, FORMAT_VERSION) if path.exists() else None


def read_report(path: Path) -> Report | None:
    """Returns the report in this file, or None if there is none."""
    data = read_report_json(path)
    return None if data is None else Report.from_json(data, path)


def write_report(path: Path, report: Report) -> None:
    write_json(path, report.to_json())

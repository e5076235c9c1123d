"""The measured figures of one drafter at one draft shape, as report.json stores them.

The field names are the keys of that file. `report/definitions.py` defines each figure.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from specalign.drafters.formats.manifest import CheckpointManifest
from specalign.engines.registry import OWN_DECODER

Verdict = Literal["faster", "slower", "unclear"]


@dataclass(frozen=True, kw_only=True)
class DrafterId:
    """Identifies a drafter at one checkpoint, or plain decoding."""

    name: str
    method: str
    step: int | None  # None for plain decoding and prompt lookup, and 0 for a drafter that was not trained here

    @property
    def is_plain(self) -> bool:
        return self.method == "plain"

    @property
    def label(self) -> str:
        return self.name if self.step is None else f"{self.name} step {self.step}"

    def is_same_drafter(self, other: "DrafterId | CheckpointManifest") -> bool:
        return self.name == other.name and self.method == other.method and self.step == other.step


PLAIN_ID = DrafterId(name="plain", method="plain", step=None)


@dataclass(frozen=True, kw_only=True)
class DrafterWithShape(DrafterId):
    """Identifies a drafter and the shape of its drafts."""

    draft_shape: str


@dataclass(frozen=True, kw_only=True)
class Setup(DrafterWithShape):
    """Says what a result was measured on."""

    dataset: str
    temperature: float
    batch_size: int = 1
    backend: str = OWN_DECODER  # or the serving engine that decoded


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Acceptance and speed, each with its 95% interval. The speeds are None where nothing was timed."""

    acceptance_rate: float | None = None
    acceptance_rate_interval: list[float] | None = None
    accepted_length: float
    accepted_length_interval: list[float] | None = None
    tokens_per_second: float | None = None
    tokens_per_second_interval: list[float] | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    end_to_end_speedup: float | None = None
    end_to_end_speedup_interval: list[float] | None = None
    verdict: Verdict | None = None
    matches_plain: float | None = None


@dataclass(frozen=True, kw_only=True)
class PromptCounts:
    """The counts and times of the answer to one prompt."""

    answer: str  # a digest of its token ids
    tokens: int
    rounds: int
    prefill_seconds: float | None
    decode_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first token at which a greedy answer differs from the expected one."""

    prompt: int  # its index
    position: int  # in the answer
    logit_gap: float  # between the two tokens


@dataclass(frozen=True, kw_only=True)
class GroupFigures:
    """The figures of a subset of a result's rounds."""

    num_prompts: int
    num_rounds: int
    accepted_length: float
    speedup: float | None


@dataclass(frozen=True, kw_only=True)
class CategoryFigures(GroupFigures):
    """The figures of the prompts of one category."""

    category: str


@dataclass(frozen=True, kw_only=True)
class ContextLengthFigures(GroupFigures):
    """The figures of the rounds in one range of context lengths."""

    up_to: int  # the range's upper end


@dataclass(frozen=True, kw_only=True)
class TrainedLengthFigures:
    """The figures of the rounds within and beyond the length of the longest training example."""

    length: int
    within: GroupFigures | None
    beyond: GroupFigures | None


@dataclass(frozen=True, kw_only=True)
class Result(Figures, Setup):
    """Everything that was measured for one drafter and shape, with one request at a time."""

    replayed: bool = False
    num_prompts: int
    num_tokens: int
    looping_share: float = 0.0
    accepted_length_without_loops: float | None = None
    per_prompt: list[PromptCounts] = field(default_factory=list)

    # Only from specalign's decoder. A serving engine does not report single rounds.
    acceptance_by_position: list[float | None] | None = None
    conditional_acceptance_by_position: list[float | None] | None = None
    chain_acceptance_by_position: list[float | None] | None = None
    calibration_error_by_position: list[float] | None = None
    by_category: list[CategoryFigures] | None = None
    by_context_length: list[ContextLengthFigures] | None = None
    by_trained_length: TrainedLengthFigures | None = None
    differences: list[Difference] | None = None

    # Only for a replayed checkpoint.
    estimated_tokens_per_second: float | None = None
    estimated_speedup: float | None = None

    # Only for a drafter whose start was measured too.
    accepted_length_gain: float | None = None
    accepted_length_gain_interval: list[float] | None = None

    # Only from a serving engine.
    matches_specalign: float | None = None

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        if self.differences is None:
            del data["differences"]  # the key is stored only where the answers were compared
        return data


@dataclass(frozen=True, kw_only=True)
class SweepResult(Figures, Setup):
    """The figures of one drafter and shape at one batch size and context length."""

    context_length: int | None  # None if the prompts kept their lengths
    num_batches: int
    mean_rows: float | None  # sequences in a target pass; below the batch size, since some finish early


def results_for(wanted: DrafterWithShape, results: Sequence[Result]) -> list[Result]:
    """Returns the results of one drafter and shape: that of specalign's decoder, and then any engine's."""
    return [result for result in results if result.is_same_drafter(wanted) and result.draft_shape == wanted.draft_shape]


def fastest_first(results: Sequence[Result]) -> list[Result]:
    """Returns the timed results, by falling speedup. Ties keep their order."""
    timed = [result for result in results if result.speedup is not None]
    return sorted(timed, key=lambda result: result.speedup or 0.0, reverse=True)

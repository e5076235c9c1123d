"""specalign.json, the manifest of a checkpoint or an export.

Format version 1 differs from version 2 only in the keys of `recipe`, which are migrated on reading.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specalign.data.recipe import Recipe, migrate_recipe
from specalign.target.identity import ModelIdentity
from specalign.utils.files import read_versioned, write_json
from specalign.utils.serialization import from_json

FORMAT_VERSION = 2
MANIFEST = "specalign.json"

CHECKSUMS = "checksums.json"  # in a checkpoint: the checksum of each of its files
RESUME = "resume"  # in a checkpoint: the folder of training state to resume from
ADAPTER = "adapter"  # in an export that merges its trained weights into a model: the folder of the unmerged weights


@dataclass(frozen=True)
class Validation:
    """Holds a checkpoint's metrics on the validation examples, for a greedy chain of draft tokens."""

    accepted_length: float
    loss: float | None = None
    acceptance_by_position: list[float | None] | None = None
    accepted_length_interval: list[float] | None = None  # 95%, by a bootstrap over the examples


@dataclass(frozen=True)
class CurvePoint:
    """Holds the accepted length on the validation examples after one step of a training."""

    step: int
    accepted_length: float


@dataclass(frozen=True)
class WarmStart:
    """Names the folder or Hub id of the drafter that training began from."""

    model: str


@dataclass(frozen=True)
class Origin:
    """Names the folder or Hub id that a drafter was imported from."""

    model: str
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointManifest:
    """Records what a drafter is and how it was made. An export repeats the manifest of its checkpoint."""

    name: str
    method: str
    step: int
    num_steps: int = 0  # in the whole training
    skipped_steps: int = 0  # for a loss or gradient that was not finite
    skipped_in_a_row: int = 0
    validation: Validation | None = None  # None in a checkpoint that was saved only to resume from

    curve: list[CurvePoint] = field(default_factory=list)  # every validation up to this step, saved or not

    target: ModelIdentity | None = None
    draft: ModelIdentity | None = None  # the model that a draft-model method started from
    start: WarmStart | None = None  # train.warm_start, or the drafter that was trained before the corpus changed
    imported: Origin | None = None  # imported.model
    corpus: str | None = None  # the id of the corpus that it was trained on
    model_written: str | None = None  # a sentence on the corpus's model-written prompts, if it has any
    data_tokens: int | None = None  # answer tokens in one epoch
    num_epochs: float | None = None  # in the whole training
    longest_row: int | None = None  # tokens in the longest training example
    recipe: Recipe = field(default_factory=dict)
    strategy: str | None = None  # train.strategy
    software: dict[str, str] = field(default_factory=dict)

    @property
    def selection_key(self) -> tuple[float, int]:
        """Orders validated checkpoints by accepted length. The later one wins a tie."""
        assert self.validation is not None
        return self.validation.accepted_length, self.step

    @classmethod
    def from_json(cls, data: dict[str, Any], where: object) -> "CheckpointManifest":
        manifest = from_json(cls, data, where)
        return replace(manifest, recipe=migrate_recipe(manifest.recipe))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"format_version": FORMAT_VERSION}


@dataclass(frozen=True, kw_only=True)
class ExportManifest:
    """Holds the keys that an export adds to its checkpoint's manifest."""

    draft_length: int  # of the chain that serve commands ask for
    draft_shape: str | None = None  # the fastest fixed shape on the validation prompts, once one has been timed
    measured: dict[str, Any] | None = None  # this checkpoint's part of a report
    exported_for: str | None = None  # the target's fingerprint
    layouts: dict[str, str] = field(default_factory=dict)  # a description of each, by its path
    files: list[str] = field(default_factory=list)  # those that specalign wrote, except the manifest and the card
    card: str | None = None  # the model card's digest, which shows whether a user has edited it
    checksums: dict[str, int] = field(default_factory=dict)  # of `files`, except the links to the target's own


def read_manifest(folder: Path) -> tuple[CheckpointManifest, ExportManifest | None]:
    """Reads both parts of a folder's manifest. The second is None unless the folder is an export."""
    path = folder / MANIFEST
    data = read_versioned(path, FORMAT_VERSION)

    export = from_json(ExportManifest, data, path) if "draft_length" in data else None
    return CheckpointManifest.from_json(data, path), export


def write_manifest(folder: Path, manifest: CheckpointManifest, export: ExportManifest | None = None) -> None:
    """Writes both parts as one flat JSON object."""
    export_keys = asdict(export) if export else {}
    write_json(folder / MANIFEST, manifest.to_json() | export_keys)

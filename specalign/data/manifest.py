"""Reads and writes manifest.json, the manifest of a corpus. Nothing here imports torch or pyarrow.

Format version 1 differs from version 2 only in the keys of `recipe`, which are migrated on reading.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specalign.data.recipe import Recipe, migrate_recipe
from specalign.target.identity import ModelIdentity
from specalign.utils.files import read_versioned, write_json
from specalign.utils.serialization import from_json

CORPUS_MANIFEST = "manifest.json"
CORPUS_VERSION = 2


@dataclass(frozen=True)
class SplitCounts:
    """Counts the examples of one split, and their tokens."""

    rows: int
    answer_tokens: int
    cut_off: int  # answers that reached the length limit


@dataclass(frozen=True)
class RowRemark:
    """Lists the rows that were skipped, or kept with a warning, for one reason."""

    reason: str
    count: int
    places: list[str]  # of the first such rows, as "line 12"


@dataclass(frozen=True)
class ReadSummary:
    """Says what became of the rows of the prompt files."""

    rows: int = 0
    skipped: list[RowRemark] = field(default_factory=list)
    noted: list[RowRemark] = field(default_factory=list)  # kept, with a warning


@dataclass(frozen=True, kw_only=True)
class CorpusOrigin:
    """Says what a corpus was made from."""

    target: ModelIdentity
    recipe: Recipe
    settings: dict[str, Any]  # by dotted key; a new run on this corpus starts from them
    reading: ReadSummary = field(default_factory=ReadSummary)
    prompt_files: str | None = None  # their stamp; while it is unchanged, the prompts need not be read again
    answered_by: str = "specalign"
    left_out: list[int] = field(default_factory=list)  # the row ids that a server refused


@dataclass(frozen=True, kw_only=True)
class CorpusManifest(CorpusOrigin):
    """Adds what a corpus contains to what it was made from."""

    id: str  # a digest of every example
    parts: list[str]  # the Parquet files
    splits: dict[str, SplitCounts]


def read_corpus_manifest(folder: Path) -> CorpusManifest:
    """Reads the manifest in `folder`, and migrates one of format version 1."""
    path = folder / CORPUS_MANIFEST
    manifest = from_json(CorpusManifest, read_versioned(path, CORPUS_VERSION), path)
    return replace(manifest, recipe=migrate_recipe(manifest.recipe))


def write_corpus_manifest(folder: Path, manifest: CorpusManifest) -> None:
    write_json(folder / CORPUS_MANIFEST, {"format_version": CORPUS_VERSION} | asdict(manifest))

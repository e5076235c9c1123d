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


@dataclass(frozen=True)
class EarlierCorpus:
    """Identifies a corpus as it was before rows were added to it."""

    id: str
    end_row_id: int  # it had the rows with lower ids


@dataclass(frozen=True)
class SyntheticRows:
    """Locates prompts that the target wrote for itself in one go."""

    first_row_id: int
    count: int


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
    has_bundled_prompts: bool = False
    synthetic: list[SyntheticRows] = field(default_factory=list)
    is_judged_on_synthetic: bool = False  # whether validation or test has no prompt but the target's own
    grown_from: list[EarlierCorpus] = field(default_factory=list)  # oldest first
    # The ids of the corpus that an earlier target answered, oldest first. Its prompts have kept their splits.
    replaced: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CorpusManifest(CorpusOrigin):
    """Adds what a corpus contains to what it was made from."""

    id: str  # a digest of every example
    parts: list[str]  # the Parquet files
    splits: dict[str, SplitCounts]

    @property
    def num_rows(self) -> int:
        return sum(split.rows for split in self.splits.values())

    @property
    def num_answer_tokens(self) -> int:
        return sum(split.answer_tokens for split in self.splits.values())

    @property
    def num_synthetic_rows(self) -> int:
        return sum(rows.count for rows in self.synthetic)

    @property
    def own_ids(self) -> list[str]:
        """The ids that this corpus has had as it grew, oldest first."""
        return [*(earlier.id for earlier in self.grown_from), self.id]

    @property
    def model_written(self) -> str | None:
        """Says which of the prompts a model wrote, or is None if the user gave them all."""
        num_synthetic = self.num_synthetic_rows
        if not num_synthetic:
            return (
                "The prompts are specalign's bundled ones, which are model-written."
                if self.has_bundled_prompts
                else None
            )
        if num_synthetic >= self.num_rows:
            return "The prompts are model-written: the target wrote them all for itself, the held-out ones included."

        written = f"The target wrote {num_synthetic:,} of the {self.num_rows:,} prompts for itself."
        if self.is_judged_on_synthetic:
            return f"{written} Those model-written prompts are held out too, since the given ones are too few."
        if self.has_bundled_prompts:
            return f"{written} The others, which include the held-out ones, are bundled and model-written too."
        return f"{written} None of those model-written prompts is used to choose or to measure a drafter."


def read_corpus_manifest(folder: Path) -> CorpusManifest:
    """Reads the manifest in `folder`, and migrates one of format version 1."""
    path = folder / CORPUS_MANIFEST
    stored = read_versioned(path, CORPUS_VERSION)
    manifest = from_json(CorpusManifest, stored, path)
    if "has_bundled_prompts" not in stored:
        names_prompts = manifest.settings.get("data.path") or manifest.settings.get("data.mix")
        manifest = replace(manifest, has_bundled_prompts=not names_prompts)
    return replace(manifest, recipe=migrate_recipe(manifest.recipe))


def write_corpus_manifest(folder: Path, manifest: CorpusManifest) -> None:
    write_json(folder / CORPUS_MANIFEST, {"format_version": CORPUS_VERSION} | asdict(manifest))

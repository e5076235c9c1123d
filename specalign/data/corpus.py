"""The target's answers on disk: Parquet parts and a manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from specalign.data.rows import Row
from specalign.data.splits import TRAIN, VALIDATION
from specalign.errors import UserError, require, summary
from specalign.files import digest, read_versioned, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FEATURES = "features"
_ROWS_PER_PART = 4096
_SCHEMA = pa.schema(
    [
        ("row_id", pa.int64()),
        ("split", pa.string()),
        ("category", pa.string()),
        ("input_ids", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.int8())),
        ("finish_reason", pa.string()),
        ("prompt_key", pa.string()),
    ]
)


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        self.id: str = self.manifest["id"]

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / MANIFEST).exists()

    def foreign_files(self) -> list[str]:
        """What someone else has put into the folder."""
        ours = {MANIFEST, FEATURES, *self.manifest["parts"]}
        return sorted(path.name for path in self.folder.iterdir() if path.name not in ours)

    def rows(self, split: str) -> list[Row]:
        remedy = f"Restore it, or delete {self.folder} to generate it again."
        try:
            tables = [
                pq.read_table(self.folder / part, filters=[("split", "=", split)]) for part in self.manifest["parts"]
            ]
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"The corpus is damaged: {summary(error)}\n{remedy}") from error
        rows = [Row(**record) for table in tables for record in table.to_pylist()]
        require(len(rows) == self.manifest["splits"][split]["rows"], f"The corpus has lost {split} rows. {remedy}")
        return rows

    def seen_keys(self) -> set[str]:
        """The prompts that train or choose a drafter, and so cannot be reported on."""
        return {row.prompt_key for split in (TRAIN, VALIDATION) for row in self.rows(split)}


def write_corpus(folder: Path, rows: Sequence[Row], description: dict[str, Any]) -> None:
    parts: list[str] = []
    digests, splits = [], {}
    for start in range(0, len(rows), _ROWS_PER_PART):
        records = [asdict(row) for row in rows[start : start + _ROWS_PER_PART]]
        parts.append(f"part-{len(parts):05d}.parquet")
        digests.append(digest(records))
        pq.write_table(pa.Table.from_pylist(records, _SCHEMA), folder / parts[-1])
    for split in sorted({row.split for row in rows}):
        members = [row for row in rows if row.split == split]
        splits[split] = {
            "rows": len(members),
            "answer_tokens": sum(sum(row.loss_mask) for row in members),
            "cut_off": sum(row.finish_reason == "length" for row in members),
        }
    manifest = {"format_version": FORMAT_VERSION, "id": digest(digests), "parts": parts, "splits": splits}
    write_json(folder / MANIFEST, manifest | description)

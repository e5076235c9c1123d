"""The target's answers on disk: Parquet parts and a manifest."""

import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from specalign.data.example import Example
from specalign.data.manifest import (
    CORPUS_MANIFEST,
    CorpusManifest,
    CorpusOrigin,
    SplitCounts,
    read_corpus_manifest,
    write_corpus_manifest,
)
from specalign.data.splits import TEST
from specalign.data.table import ExampleTable
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import digest, staged_file

HIDDEN_STATES_FOLDER = "features"
_MAPPED = "rows.arrow"  # the parts again, uncompressed, so that any row can be read alone
_ROWS_PER_PART, _ROWS_PER_BATCH = 4096, 256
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
        self.manifest = read_corpus_manifest(folder)
        self.id: str = self.manifest.id
        self._remedy = f"Restore it, or delete {folder} to generate it again."

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / CORPUS_MANIFEST).exists()

    def foreign_files(self) -> list[str]:
        """What someone else has put into the folder."""
        ours = {CORPUS_MANIFEST, HIDDEN_STATES_FOLDER, *self.manifest.parts}
        return sorted(path.name for path in self.folder.iterdir() if path.name not in ours and _MAPPED not in path.name)

    def examples(self, split: str) -> ExampleTable:
        rows = ExampleTable.of_split(self._batches, split)
        require(len(rows) == self.manifest.splits[split].rows, f"The corpus has lost {split} rows. {self._remedy}")
        return rows

    def seen_keys(self) -> set[str]:
        """The prompts that train or choose a drafter, and so cannot be reported on."""
        records = (record for batch in self._batches for record in batch.select(["split", "prompt_key"]).to_pylist())
        return {record["prompt_key"] for record in records if record["split"] != TEST}

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        try:
            stats = [(self.folder / part).stat() for part in self.manifest.parts]
        except OSError as error:
            raise UserError(f"The corpus is damaged: {first_line(error)}\n{self._remedy}") from error
        stamp = digest([self.id, [(stat.st_size, stat.st_mtime_ns) for stat in stats]])
        schema = _SCHEMA.with_metadata({"parts": stamp})
        with suppress(OSError, pa.ArrowException):
            return _read_mapped(self.folder / _MAPPED, schema)
        with suppress(OSError):
            return self._map(self.folder / _MAPPED, schema)
        # The corpus is read-only. A mapping outlives its file's name.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return self._map(Path(folder) / _MAPPED, schema)

    def _map(self, path: Path, schema: pa.Schema) -> list[pa.RecordBatch]:
        with staged_file(path) as staging, pa.ipc.new_file(str(staging), schema) as writer:
            for batch in self._read_parts():
                writer.write_batch(batch.cast(schema))
        return _read_mapped(path, schema)

    def _read_parts(self) -> Iterator[pa.RecordBatch]:
        try:
            for part in self.manifest.parts:
                with pq.ParquetFile(self.folder / part, page_checksum_verification=True) as file:
                    yield from file.iter_batches(_ROWS_PER_BATCH, columns=_SCHEMA.names, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"The corpus is damaged: {first_line(error)}\n{self._remedy}") from error


def _read_mapped(path: Path, schema: pa.Schema) -> list[pa.RecordBatch]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    if not reader.schema.equals(schema, check_metadata=True):
        raise pa.ArrowInvalid(f"{path} was made from other parts")
    return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def write_corpus(folder: Path, rows: Iterable[Example], origin: CorpusOrigin) -> None:
    """Holds one part in memory at a time."""
    parts: list[str] = []
    splits: dict[str, Counter[str]] = defaultdict(Counter)
    digests, unread = [], iter(rows)
    while members := list(itertools.islice(unread, _ROWS_PER_PART)):
        records = [vars(row) for row in members]
        parts.append(f"part-{len(parts):05d}.parquet")
        digests.append(digest(records))
        pq.write_table(pa.Table.from_pylist(records, _SCHEMA), folder / parts[-1], write_page_checksum=True)
        for row in members:
            splits[row.split].update(
                rows=1, answer_tokens=sum(row.loss_mask), cut_off=int(row.finish_reason == "length")
            )
    counts = {split: SplitCounts(**splits[split]) for split in sorted(splits)}
    write_corpus_manifest(folder, CorpusManifest(id=digest(digests), parts=parts, splits=counts, **vars(origin)))

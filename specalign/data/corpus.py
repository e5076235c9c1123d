"""Reads and writes a corpus: the target's answers, as Parquet parts with a manifest."""

import itertools
import re
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from specalign.data.example import Example
from specalign.data.manifest import (
    CORPUS_MANIFEST,
    CorpusManifest,
    CorpusOrigin,
    SplitCounts,
    read_corpus_manifest,
    write_corpus_manifest,
)
from specalign.data.splits import TRAIN, VALIDATION
from specalign.data.table import ExampleTable
from specalign.utils.digests import ListDigest, digest
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import move_file, staged_file
from specalign.utils.iterables import batched

HIDDEN_STATES_FOLDER = "features"
EARLIER_SPLITS = "earlier-splits.safetensors"  # the prompt keys of a replaced corpus, by split

_ARROW_COPY = "rows.arrow"  # the parts again, uncompressed and memory-mapped, so that any example can be read alone
# A command that was killed while it extended the corpus may have left such files beyond those of the manifest.
_NUMBERED_FILE = re.compile(r"part-\d{5,}\.parquet|synthetic-\d+\.jsonl")
_CHECKSUM_KEY = b"crc32"  # in the metadata of each of its record batches
_EXAMPLES_PER_PART = 4096
_EXAMPLES_PER_RECORD_BATCH = 256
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
    """Reads a finished corpus. The examples stay on disk until they are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_corpus_manifest(folder)
        self.id: str = self.manifest.id
        self._remedy = f"Restore it, or delete {folder} to generate it again."

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / CORPUS_MANIFEST).exists()

    def foreign_files(self) -> list[str]:
        """Returns the names of the files in the folder that specalign did not write."""
        corpus_files = {CORPUS_MANIFEST, HIDDEN_STATES_FOLDER, EARLIER_SPLITS, *self.manifest.parts}
        names = [path.name for path in self.folder.iterdir() if not _NUMBERED_FILE.fullmatch(path.name)]
        # The name of a half-written Arrow copy contains the name of the finished one.
        return sorted(name for name in names if name not in corpus_files and _ARROW_COPY not in name)

    def examples(self, split: str) -> ExampleTable:
        """Returns the examples of one split, after checking their number against the manifest."""
        examples = ExampleTable.of_split(self._record_batches, split)
        require(len(examples) == self.manifest.splits[split].rows, f"The corpus has lost {split} rows. {self._remedy}")
        return examples

    def held_out(self, split: str) -> ExampleTable:
        """Returns the examples that drafters are judged on. Synthetic ones count only if there are no others."""
        examples = self.examples(split)
        is_given = ~self.is_synthetic(examples.row_ids())
        return examples.where(is_given) if is_given.any() else examples

    def is_synthetic(self, row_ids: NDArray) -> NDArray:
        """Returns, for each row id, whether the target wrote that prompt."""
        is_synthetic = np.zeros(len(row_ids), bool)
        for rows in self.manifest.synthetic:
            is_synthetic |= (rows.first_row_id <= row_ids) & (row_ids < rows.first_row_id + rows.count)
        return is_synthetic

    @property
    def end_row_id(self) -> int:
        """An id above those of all its rows."""
        last_ids = [self._record_batches[-1]["row_id"][-1].as_py(), *self.manifest.left_out]
        return max(last_ids) + 1

    def seen_among(self, keys: Collection[str]) -> set[str]:
        """Returns the `keys` of training or validation prompts, which an evaluation must not report on."""
        if not keys:
            return set()
        return {key for split in (TRAIN, VALIDATION) for key in self.examples(split).prompt_keys() if key in keys}

    @cached_property
    def _record_batches(self) -> list[pa.RecordBatch]:
        """Memory-maps the Arrow copy, and first writes it if it is missing, damaged or out of date."""
        schema = _SCHEMA.with_metadata({"parts": self._digest_of_parts()})
        with suppress(OSError, pa.ArrowException):
            return _map_arrow_copy(self.folder / _ARROW_COPY, schema)
        with suppress(OSError):
            return self._write_and_map_arrow_copy(self.folder / _ARROW_COPY, schema)

        # The corpus is read-only. A memory mapping stays valid after its file is deleted.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return self._write_and_map_arrow_copy(Path(folder) / _ARROW_COPY, schema)

    def _digest_of_parts(self) -> str:
        """Returns a digest that changes whenever a part is modified."""
        try:
            stats = [(self.folder / part).stat() for part in self.manifest.parts]
        except OSError as error:
            raise self._damage_error(error) from error
        return digest([self.id, [(stat.st_size, stat.st_mtime_ns) for stat in stats]])

    def _write_and_map_arrow_copy(self, path: Path, schema: pa.Schema) -> list[pa.RecordBatch]:
        with staged_file(path) as staging, pa.ipc.new_file(str(staging), schema) as writer:
            for batch in self._read_parts():
                batch = batch.cast(schema)
                writer.write_batch(batch, custom_metadata={_CHECKSUM_KEY: _batch_checksum(batch)})
        return _map_arrow_copy(path, schema)

    def _read_parts(self) -> Iterator[pa.RecordBatch]:
        try:
            for part in self.manifest.parts:
                with pq.ParquetFile(self.folder / part, page_checksum_verification=True) as file:
                    yield from file.iter_batches(_EXAMPLES_PER_RECORD_BATCH, columns=_SCHEMA.names, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise self._damage_error(error) from error

    def _damage_error(self, cause: Exception) -> UserError:
        return UserError(f"The corpus is damaged: {first_line(cause)}\n{self._remedy}")


def _map_arrow_copy(path: Path, schema: pa.Schema) -> list[pa.RecordBatch]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    if not reader.schema.equals(schema, check_metadata=True):
        raise pa.ArrowInvalid(f"{path} was made from other parts")

    batches = []
    for index in range(reader.num_record_batches):
        batch, metadata = reader.get_batch_with_custom_metadata(index)
        batch.validate(full=True)  # damaged offsets could point outside the file
        if not metadata or metadata.get(_CHECKSUM_KEY) != _batch_checksum(batch):
            raise pa.ArrowInvalid(f"{path} is damaged")
        batches.append(batch)
    return batches


def _batch_checksum(batch: pa.RecordBatch) -> bytes:
    return str(zlib.crc32(batch.serialize())).encode()


def write_corpus(
    folder: Path, rows: Iterable[Example], origin: CorpusOrigin, base: CorpusManifest | None = None
) -> None:
    """Writes the examples and their manifest into `folder`, holding one record batch in memory at a time.

    With a `base`, the manifest lists that corpus's parts first. They are not copied.
    """
    part_names = list(base.parts) if base else []
    part_digests = [base.id] if base else []
    counts = dict(base.splits) if base else {}

    batches = batched(rows, _EXAMPLES_PER_RECORD_BATCH)
    for first_batch in batches:
        later_batches = itertools.islice(batches, _EXAMPLES_PER_PART // _EXAMPLES_PER_RECORD_BATCH - 1)
        name = f"part-{len(part_names):05d}.parquet"
        part_names.append(name)
        part_digests.append(_write_part(folder / name, itertools.chain([first_batch], later_batches), counts))

    splits = {split: counts[split] for split in sorted(counts)}
    manifest = CorpusManifest(id=digest(part_digests), parts=part_names, splits=splits, **vars(origin))
    write_corpus_manifest(folder, manifest)


def merge_into_corpus(folder: Path, addition: Path) -> None:
    """Moves the files that `write_corpus` wrote with a base into that base's folder.

    The manifest moves last, so the corpus is the old one until it is wholly the new one.
    """
    manifest = addition / CORPUS_MANIFEST
    files = [path for path in sorted(addition.rglob("*")) if path.is_file() and path != manifest]
    for path in [*files, manifest]:
        move_file(path, folder / path.relative_to(addition))


def _write_part(path: Path, batches: Iterable[list[Example]], counts: dict[str, SplitCounts]) -> str:
    """Writes one Parquet file, adds its examples to `counts`, and returns their digest."""
    part_digest = ListDigest()
    with pq.ParquetWriter(path, _SCHEMA, write_page_checksum=True) as writer:
        for examples in batches:
            writer.write_table(pa.Table.from_pylist([vars(example) for example in examples], _SCHEMA))
            for example in examples:
                part_digest.append(vars(example))
                _add_to_counts(counts, example)
    return part_digest.value


def _add_to_counts(counts: dict[str, SplitCounts], example: Example) -> None:
    before = counts.get(example.split, SplitCounts(rows=0, answer_tokens=0, cut_off=0))
    counts[example.split] = SplitCounts(
        rows=before.rows + 1,
        answer_tokens=before.answer_tokens + sum(example.loss_mask),
        cut_off=before.cut_off + int(example.finish_reason == "length"),
    )

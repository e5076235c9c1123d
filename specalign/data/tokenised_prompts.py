"""Tokenises a data set once, on all cores, into an Arrow file that every rank and every resumed command maps.

A small data set takes a moment, so it stays in memory and no file is written.
"""

import functools
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from specalign.data.conversation import Conversation
from specalign.data.manifest import ReadSummary
from specalign.data.prompt_table import PROMPT_SCHEMA, PromptTable, to_record_batches
from specalign.data.prompts import (
    ConversationDigest,
    Encoded,
    digest_conversations,
    encode_conversation,
    open_read_log,
    stream_conversations,
    to_prompts,
)
from specalign.data.readers.sources import stamp_files
from specalign.data.settings import DatasetSpec
from specalign.data.tokenization import PromptEncoder
from specalign.utils.concurrency import map_on_processes, usable_cores
from specalign.utils.digests import checksum, digest
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import read_versioned, staged_folder, write_json
from specalign.utils.iterables import batched
from specalign.utils.locks import Lock
from specalign.utils.serialization import from_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_IN_MEMORY = 2048  # conversations

_TABLE = "prompts.arrow"
_SUMMARY = "prompts.json"
_CONVERSATIONS_PER_TASK = 64
_MAX_WORKERS = 16  # the one process that reads the rows cannot feed more


@dataclass(frozen=True)
class PromptSummary:
    """Says what the prompts were read from, and what became of the rows."""

    content: str  # `ConversationDigest` of the data set
    files: str | None  # `stamp_files` of the data set, from before it was read
    reading: ReadSummary


@dataclass(frozen=True)
class TokenisedPrompts:
    """Holds a small data set's record batches, or the path of a large one's. It can be sent to the other ranks."""

    summary: PromptSummary
    batches: list[pa.RecordBatch] | Path

    def open(self) -> PromptTable:
        if not isinstance(self.batches, Path):
            return PromptTable(self.batches)
        try:
            reader = pa.ipc.open_file(pa.memory_map(str(self.batches)))
        except OSError as error:
            raise UserError(f"{first_line(error)}\nEvery rank must see the same file system.") from error
        return PromptTable([reader.get_batch(index) for index in range(reader.num_record_batches)])


def tokenise(dataset_spec: DatasetSpec, encoder: PromptEncoder, folder: Path) -> TokenisedPrompts:
    """Returns the data set's prompts, from `folder` if it has them for the same files, settings and tokenizer."""
    reader = _Reader(dataset_spec, encoder)
    table_folder = folder / digest([FORMAT_VERSION, reader.files or asdict(dataset_spec), encoder.fingerprint()])
    if stored := _read_stored(table_folder, dataset_spec):
        return stored

    first = list(itertools.islice(reader.conversations, MAX_IN_MEMORY + 1))
    if len(first) <= MAX_IN_MEMORY:
        batches = list(reader.record_batches(_encode_all(encoder, first)))
        return TokenisedPrompts(reader.summary(), batches)

    with Lock(folder / ".lock") as lock:
        lock.acquire(write=True, wait=True)
        # Another job of a sweep may have written it in the meantime.
        stored = _read_stored(table_folder, dataset_spec)
        return stored or _write(reader, itertools.chain(first, reader.conversations), table_folder)


def remove_other_tables(folder: Path, prompts: TokenisedPrompts) -> None:
    """Deletes the tables that were made from other inputs. No other command may be generating from them."""
    if not folder.exists():
        return
    with Lock(folder / ".lock") as lock:
        lock.acquire(write=True, wait=True)
        for table_folder in folder.iterdir():
            if table_folder.is_dir() and table_folder / _TABLE != prompts.batches:
                shutil.rmtree(table_folder)


class _Reader:
    """Reads a data set once, and sums up what it has read."""

    def __init__(self, dataset_spec: DatasetSpec, encoder: PromptEncoder) -> None:
        self.encoder = encoder
        self.files = stamp_files(dataset_spec)
        self._read_log = open_read_log(dataset_spec)
        self._digest = ConversationDigest()
        self.conversations = map(self._digest.add, stream_conversations(dataset_spec, self._read_log))

    def record_batches(self, encoded: Iterable[Encoded]) -> Iterator[pa.RecordBatch]:
        return to_record_batches(to_prompts(encoded, self._read_log))

    def summary(self) -> PromptSummary:
        return PromptSummary(content=self._digest.value, files=self.files, reading=self._read_log.summary())


def _encode_all(encoder: PromptEncoder, conversations: list[Conversation]) -> list[Encoded]:
    return [encode_conversation(encoder, conversation) for conversation in conversations]


def _encode_in_worker(encoder: PromptEncoder, conversations: list[Conversation]) -> list[Encoded]:
    # The tokenizer's own threads do not survive a fork, and it would wait for them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return _encode_all(encoder, conversations)


def _write(reader: _Reader, conversations: Iterator[Conversation], table_folder: Path) -> TokenisedPrompts:
    """Writes the table. The caller holds the lock."""
    num_workers = min(len(usable_cores()) or os.cpu_count() or 1, _MAX_WORKERS)
    log.info("Tokenising the prompts on %d core(s), into %s.", num_workers, table_folder.parent)
    tasks = batched(conversations, _CONVERSATIONS_PER_TASK)
    outputs = map_on_processes(functools.partial(_encode_in_worker, reader.encoder), tasks, num_workers)

    with staged_folder(table_folder) as staging, closing(outputs):
        encoded = tqdm(itertools.chain.from_iterable(outputs), desc="tokenise", unit="prompt", mininterval=1)
        with pa.ipc.new_file(str(staging / _TABLE), PROMPT_SCHEMA) as writer:
            for batch in reader.record_batches(encoded):
                writer.write_batch(batch)

        summary = reader.summary()
        header = {"format_version": FORMAT_VERSION, "checksum": checksum(staging / _TABLE)}
        write_json(staging / _SUMMARY, header | asdict(summary))
    return TokenisedPrompts(summary, table_folder / _TABLE)


def _read_stored(table_folder: Path, dataset_spec: DatasetSpec) -> TokenisedPrompts | None:
    """Returns None if the table is missing, damaged or out of date."""
    try:
        stored = read_versioned(table_folder / _SUMMARY, FORMAT_VERSION)
        summary = from_json(PromptSummary, stored, table_folder / _SUMMARY)
        if checksum(table_folder / _TABLE) != stored.get("checksum"):
            return None
    except (UserError, OSError):
        return None

    # Only reading it shows whether a data set on the Hub has changed.
    if summary.files is None and digest_conversations(stream_conversations(dataset_spec)) != summary.content:
        return None

    log.info("Reusing the tokenised prompts in %s.", table_folder.parent)
    return TokenisedPrompts(summary, table_folder / _TABLE)

"""Opens a prompt file, decodes it, and passes it to the reader for its format."""

import io
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from specalign.data.readers import csv_files, json_files, text_files
from specalign.data.readers.records import MAX_ROW_CHARACTERS, Record, columnar_records
from specalign.data.readers.text_formats import TEXT_EXTENSIONS, TextFormat, detect_format
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, first_line, require

log = logging.getLogger(__name__)

EXTENSIONS = (*TEXT_EXTENSIONS, ".parquet")
MAX_DOCUMENT_CHARACTERS = 1 << 30

_HEAD_SIZE = 1 << 20  # the encoding is judged from this many bytes, and the format from this many characters
_PARQUET_BATCH_ROWS = 256
_PARQUET_SIGNATURE = b"PAR1"
_UNSUPPORTED_SIGNATURES = (
    b"PK\x03\x04",  # zip, which includes .xlsx and .docx
    b"\xd0\xcf\x11\xe0",  # .xls and .doc
    b"%PDF",
    b"{\\rtf",
    b"\xfd7zXZ",
    b"ARROW1",
)
_END_PADDING = "\0\x1a"  # NUL, and the mark with which DOS ended a file
# A word in another script, under a single-byte code page or Shift JIS. In cp1252 such bytes come alone or in pairs.
_NON_WESTERN_WORD = re.compile(rb"[\xa1-\xff]{4}|(?:[\x81-\x9f][\x40-\xff]){3}")


def file_records(path: Path, source: DataSource) -> Iterator[Record]:
    """Yields the rows of a Parquet or text file, which may be compressed with gzip or zstd."""
    # Opened by descriptor, the file has no name, so xopen goes by its content and not by its extension.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw_file:
        try:
            with _decompress(raw_file) as file:
                yield from _read_records(file, path, source)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Arrow, and each library that xopen may choose, has its own error types
            raise UserError(f"{path} is damaged or cut short: {first_line(error)}. Save or fetch it again.") from error


def _decompress(raw_file: io.BufferedReader) -> IO[bytes]:
    from xopen import xopen

    # xopen cannot be limited to gzip and zstd, and it would take a text that starts with "BZh" for bzip2.
    if raw_file.peek().startswith((b"BZh", *_UNSUPPORTED_SIGNATURES)):
        return raw_file
    return xopen(raw_file, "rb", threads=0)


def _read_records(file: IO[bytes], path: Path, source: DataSource) -> Iterator[Record]:
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    require(
        not head.startswith(_UNSUPPORTED_SIGNATURES),
        f"{path} is a spreadsheet, a document or an archive. Save its prompts as CSV, JSON Lines or text.",
    )
    if head.startswith(_PARQUET_SIGNATURE):
        return _parquet_records(file)

    encoding = source.encoding or _choose_encoding(head, path, source.section)
    # Undecodable bytes become surrogates, and only the rows that hold one are skipped later.
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    return _text_records(text, path, source)


def _parquet_records(file: IO[bytes]) -> Iterator[Record]:
    import pyarrow.parquet as pq

    batches = pq.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS)
    return columnar_records(row for batch in batches for row in batch.to_pylist())


def _choose_encoding(head: bytes, path: Path, section: str) -> str:
    """Returns the file's Unicode encoding, or cp1252 if most of its non-ASCII characters are invalid in that.

    chardet and charset-normalizer would not do. They take UTF-8 with one broken byte for a code page, which garbles
    every row, and they misread short cp1252 text.
    """
    encoding = json.detect_encoding(head)

    non_ascii = re.sub("[\0-\x7f]", "", head.decode(encoding, "replace"))
    is_mostly_valid = 2 * non_ascii.count("\ufffd") <= len(non_ascii)
    # A replacement character that the file itself holds is not a decoding error.
    if is_mostly_valid or "\ufffd".encode() in head:
        return encoding

    require(
        not _NON_WESTERN_WORD.search(head),
        f"{path} is not UTF-8 text, and its encoding is unclear. Save it as UTF-8, or give {section}.encoding.",
    )
    log.warning("%s is not UTF-8, and is read as Western European (cp1252). If not, give %s.encoding.", path, section)
    return "cp1252"


def _text_records(text: IO[str], path: Path, source: DataSource) -> Iterator[Record]:
    head = text.read(_HEAD_SIZE).lstrip("\ufeff")
    num_nuls = head.rstrip("\0").count("\0")
    max_nuls = len(head) // 100 + 1  # about 1%; binary files have more
    require(num_nuls <= max_nuls, f"{path} is not a text file. Give JSON, Parquet, CSV or text.")
    text.seek(0)

    text_format = detect_format(head, path, source)
    log.info("Reading %s as %s.", path, text_format)

    if text_format is TextFormat.JSON:
        return json_files.document_records(_read_document(text, path), str(path))
    lines = _read_lines(text, path)
    if isinstance(text_format, csv_files.Header):
        return csv_files.table_records(lines, text_format, str(path))
    if text_format is TextFormat.JSON_LINES:
        return json_files.line_records(lines)
    if text_format is TextFormat.PARAGRAPHS:
        return text_files.paragraph_records(lines)
    return text_files.line_records(lines, path, source.section)


def _read_lines(text: IO[str], path: Path) -> Iterator[str]:
    """Yields each line, and refuses an enormous one before it fills the memory."""
    for number in itertools.count(1):
        line = text.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            return
        require(
            len(line) <= MAX_ROW_CHARACTERS,
            f"Line {number} of {path} has more than {MAX_ROW_CHARACTERS:,} characters, which no context holds.",
        )
        # Files that were concatenated each keep their byte-order mark.
        yield line.lstrip("\ufeff").rstrip(_END_PADDING)


def _read_document(text: IO[str], path: Path) -> str:
    content = text.read(MAX_DOCUMENT_CHARACTERS + 1)
    require(
        len(content) <= MAX_DOCUMENT_CHARACTERS,
        f"{path} is one JSON document of over {MAX_DOCUMENT_CHARACTERS:,} characters. Save it as JSON Lines.",
    )
    return content.rstrip(_END_PADDING)

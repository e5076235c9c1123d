"""Rows from a file. Its content says what kind it is; its extension only settles doubts."""

import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from specalign.data.readers import csv_files, json_files
from specalign.data.readers.records import MAX_ROW_CHARACTERS, Record
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, first_line, require

log = logging.getLogger(__name__)

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
EXTENSIONS = (*_JSON, *_TABLES, ".txt", ".parquet")
MAX_DOCUMENT_CHARACTERS = 1 << 30
_JSON_START = re.compile(r'\[\s*(\[?\s*\{|"([^"\\]|\\.)*"\s*[,\]]|\]\s*$)|\{\s*"')
_HEAD_BYTES = 1 << 20
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"{\\rtf", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"ARROW1")


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_records(path: Path, source: DataSource) -> Iterator[Record]:
    try:
        with _open(path) as file:
            head = file.read(_HEAD_BYTES)
            file.seek(0)
            require(
                not head.startswith(_OTHER_FORMATS),
                f"{path} is a spreadsheet, a document or an archive. Save its prompts as CSV, JSON Lines or text.",
            )
            yield from _parquet_records(file) if head.startswith(b"PAR1") else _text_records(file, head, path, source)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short: {first_line(error)}. Save or fetch it again.") from error


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")


def _parquet_records(file: IO[bytes]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = (row for batch in pq.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        yield from (Record(f"row {number}", row) for number, row in enumerate(rows, 1))
    except pa.ArrowException as error:
        raise EOFError(first_line(error)) from error


def _encoding(head: bytes, path: Path, section: str) -> str:
    """Unicode shows in the first bytes. A statistical guess at the rest takes some valid UTF-8 for a code page."""
    unicode = json.detect_encoding(head)
    beyond_ascii = re.sub("[\0-\x7f]", "", head.decode(unicode, "replace"))
    if 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii) or b"\xef\xbf\xbd" in head:
        return unicode
    # In Western text such bytes stand alone or in pairs.
    require(
        not re.search(rb"[\xa1-\xff]{4}|(?:[\x81-\x9f][\x40-\xff]){3}", head),
        f"{path} is not UTF-8 text, and its encoding is unclear. Save it as UTF-8, or give {section}.encoding.",
    )
    log.warning("%s is not UTF-8, and is read as Western European (cp1252). If not, give %s.encoding.", path, section)
    return "cp1252"


def _text_records(file: IO[bytes], start: bytes, path: Path, source: DataSource) -> Iterator[Record]:
    # A row with undecodable bytes is skipped later, so that it costs no more than itself.
    text = io.TextIOWrapper(file, source.encoding or _encoding(start, path, source.section), "surrogateescape")
    head = text.read(_HEAD_BYTES).lstrip("\ufeff")
    require(
        head.rstrip("\0").count("\0") <= len(head) // 100 + 1,
        f"{path} is not a text file. Give JSON, Parquet, CSV or text.",
    )
    text.seek(0)
    kind, lines = _kind(head, path, source), _lines(text, path)
    log.info("Reading %s as %s.", path, kind)
    if isinstance(kind, csv_files.Header):
        return csv_files.table_records(lines, kind, str(path))
    if kind == "JSON":
        return json_files.document_records(_whole(text, path), str(path))
    return json_files.line_records(lines) if kind == "JSON Lines" else _plain_records(lines, path, source)


def _json_kind(lines: list[str], suffix: str) -> str | None:
    body = "".join(line for line in lines if not line.lstrip().startswith(json_files.ASIDES)).lstrip()
    starts_as_json = _JSON_START.match(body) or (suffix in _JSON and body.startswith(("{", "[")))
    # A list that runs over several lines, or an indented object, has a first line that is no value by itself.
    is_open = starts_as_json and (re.match(r"\{\s*\n", body) or (body[0] == "[" and not _is_row(lines[0], suffix)))
    has_rows = 2 * sum(_is_row(line, suffix) for line in lines) >= len(lines) or (
        starts_as_json and suffix in _JSON[1:]
    )
    if len(lines) > 1 and has_rows and not is_open:
        return "JSON Lines"
    return "JSON" if starts_as_json else None


def _kind(head: str, path: Path, source: DataSource) -> str | csv_files.Header:
    lines, suffix = list(itertools.islice(filter(str.strip, io.StringIO(head)), 20)), extension(path)
    if kind := _json_kind(lines, suffix) or csv_files.find_header(head, source.column, suffix in _TABLES):
        return kind
    is_tabbed = len(lines) > 1 and all("\t" in line.strip() for line in lines)
    if lines and (suffix in _TABLES or is_tabbed or source.column):
        wanted = f"the column {source.column}" if source.column else "a column such as prompt, question or messages"
        raise UserError(
            f"{path} has no header with {wanted}. Its first row is {str(csv_files.first_row(head))[:200]}.\nGive "
            f"{source.section}.column=NAME, or a number such as {source.section}.column=1 if it has no header."
        )
    require(not lines or suffix not in _JSON, f"{path} is not JSON. If it holds a prompt on each line, name it .txt.")
    return "text, a prompt to a line" if source.text_rows == "lines" else "text, a prompt to a paragraph"


def _is_row(line: str, suffix: str) -> bool:
    with suppress(ValueError):
        value = json_files.parse_line(line)
        return isinstance(value, dict | list) or (isinstance(value, str) and suffix in _JSON)
    return False


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(MAX_ROW_CHARACTERS + 1)
        require(
            len(line) <= MAX_ROW_CHARACTERS,
            f"Line {number} of {path} has more than {MAX_ROW_CHARACTERS:,} characters, which no context holds.",
        )
        if not line:
            return
        # Joined files keep each one's byte-order mark, and DOS ended a file with a mark of its own.
        yield line.lstrip("\ufeff").rstrip("\0\x1a")


def _whole(text: IO[str], path: Path) -> str:
    content = text.read(MAX_DOCUMENT_CHARACTERS + 1)
    require(
        len(content) <= MAX_DOCUMENT_CHARACTERS,
        f"{path} is one JSON document of over {MAX_DOCUMENT_CHARACTERS:,} characters. Save it as JSON Lines.",
    )
    return content.rstrip("\0\x1a")


def _plain_records(lines: Iterable[str], path: Path, source: DataSource) -> Iterator[Record]:
    num_paragraphs, has_warned = 0, False
    for is_text, group in itertools.groupby(enumerate(lines, 1), key=lambda entry: bool(entry[1].strip())):
        if is_text and source.text_rows == "paragraphs":
            numbers, texts = zip(*group, strict=True)
            yield Record(f"line {numbers[0]}", "".join(texts).strip())
        elif is_text:
            num_paragraphs += 1
            for index, (number, line) in enumerate(group):
                if index and num_paragraphs > 1 and not has_warned:
                    remedy = f"If its paragraphs are the prompts, give {source.section}.text_rows=paragraphs."
                    log.warning("Each line of %s is taken as a prompt. %s", path, remedy)
                    has_warned = True
                yield Record(f"line {number}", line.strip())

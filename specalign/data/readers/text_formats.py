"""Detects whether a text file holds JSON, a table or plain text. The content decides, and the extension breaks ties."""

import io
import itertools
import re
from enum import Enum
from pathlib import Path

from specalign.data.readers import csv_files, json_files
from specalign.data.readers.log_lines import is_log
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, require

_JSON_LINES_EXTENSIONS = (".jsonl", ".ndjson")
_JSON_EXTENSIONS = (".json", *_JSON_LINES_EXTENSIONS)
_TABLE_EXTENSIONS = (".csv", ".tsv")
TEXT_EXTENSIONS = (*_JSON_EXTENSIONS, *_TABLE_EXTENSIONS, ".txt")
_COMPRESSION_EXTENSION = re.compile(r"\.(gz|zstd?)\Z")

_NUM_SAMPLE_LINES = 20
_MAX_CHARACTERS_SHOWN = 200  # of the first row, in an error message
# The start of a list of objects, of chats or of strings, an empty list, or the start of an object.
_JSON_START = re.compile(r'\[\s*(\[?\s*\{|"([^"\\]|\\.)*"\s*[,\]]|\]\s*$)|\{\s*"')


class TextFormat(Enum):
    """Lists the formats other than a table, which its `Header` describes. A value is the wording for the log."""

    JSON = "JSON"
    JSON_LINES = "JSON Lines"
    LINES = "text, a prompt to a line"
    PARAGRAPHS = "text, a prompt to a paragraph"

    def __str__(self) -> str:
        return self.value


def extension(path: Path) -> str:
    """Returns the extension in lower case, ignoring a final one for compression."""
    return Path(_COMPRESSION_EXTENSION.sub("", path.name.lower())).suffix


def detect_format(head: str, path: Path, source: DataSource) -> TextFormat | csv_files.Header:
    """Detects a file's format from its first characters. Raises `UserError` rather than read a table as plain text."""
    non_blank_lines = (line for line in io.StringIO(head) if line.strip())
    lines = list(itertools.islice(non_blank_lines, _NUM_SAMPLE_LINES))
    suffix = extension(path)

    if json_format := _detect_json(lines, suffix):
        return json_format
    if header := csv_files.find_header(head, source.column, is_named_as_table=suffix in _TABLE_EXTENSIONS):
        return header

    if lines:
        require(
            not is_log(lines),
            f"{path} is a server's log, and its lines are not prompts. Save each request's body as a line of JSON.",
        )
        is_tab_separated = len(lines) > 1 and all("\t" in line.strip() for line in lines)
        if suffix in _TABLE_EXTENSIONS or is_tab_separated or source.column:
            raise _missing_header_error(head, path, source)
        require(suffix not in _JSON_EXTENSIONS, f"{path} is not JSON. If it holds a prompt on each line, name it .txt.")
    return TextFormat.LINES if source.text_rows == "lines" else TextFormat.PARAGRAPHS


def _detect_json(lines: list[str], suffix: str) -> TextFormat | None:
    uncommented = [line for line in lines if not line.lstrip().startswith(json_files.COMMENT_PREFIXES)]
    body = "".join(uncommented).lstrip()
    is_named_as_json = suffix in _JSON_EXTENSIONS
    starts_as_json = bool(_JSON_START.match(body)) or (is_named_as_json and body.startswith(("{", "[")))

    if starts_as_json:
        # In a document that runs over several lines, the first line is not a value by itself.
        is_indented_object = bool(re.match(r"\{\s*\n", body))
        is_multiline_list = body.startswith("[") and not _is_json_row(lines[0], suffix)
        if is_indented_object or is_multiline_list:
            return TextFormat.JSON

    if len(lines) > 1:
        num_rows = sum(_is_json_row(line, suffix) for line in lines)
        if 2 * num_rows >= len(lines) or (starts_as_json and suffix in _JSON_LINES_EXTENSIONS):
            return TextFormat.JSON_LINES
    return TextFormat.JSON if starts_as_json else None


def _is_json_row(line: str, suffix: str) -> bool:
    """Returns whether a line is a JSON object or list. A quoted string counts only in a file that is named as JSON."""
    try:
        value = json_files.parse_line(line)
    except ValueError:
        return False
    return isinstance(value, dict | list) or (isinstance(value, str) and suffix in _JSON_EXTENSIONS)


def _missing_header_error(head: str, path: Path, source: DataSource) -> UserError:
    wanted = f"the column {source.column}" if source.column else "a column such as prompt, question or messages"
    first_row = str(csv_files.first_row(head))[:_MAX_CHARACTERS_SHOWN]
    return UserError(
        f"{path} has no header with {wanted}. Its first row is {first_row}.\n"
        f"Give {source.section}.column=NAME, or a number such as {source.section}.column=1 if it has no header."
    )

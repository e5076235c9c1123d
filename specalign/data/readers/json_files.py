"""Reads rows from JSON Lines, or from one JSON document."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specalign.data.readers.columns import RECOGNISED, TURNS, is_message, normalise_keys
from specalign.data.readers.records import MAX_DEPTH, Record
from specalign.utils.errors import UserError

COMMENT_PREFIXES = ("//", "#", "```")  # the last is the fence around JSON that was pasted from a chat

_DECODER = json.JSONDecoder(strict=False)
# What may stand between two rows: whitespace, commas, byte-order marks and comments.
_FILLER = re.compile(rf"[\s,\ufeff]*(?:(?:{'|'.join(COMMENT_PREFIXES)}).*(?:\n|\Z)[\s,\ufeff]*)*")


class _TopLevelValue(NamedTuple):
    """Holds a value of a document, with the line that it starts on."""

    line_number: int
    value: Any


def parse_line(line: str) -> Any:
    """Parses a line as one JSON value, or raises `ValueError`. A comma may follow the value, as in a list."""
    # In a JSON text sequence (RFC 7464), each value starts with \x1e.
    text = line.strip().lstrip("\ufeff\x1e").removesuffix(",")
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None


def line_records(lines: Iterable[str]) -> Iterator[Record]:
    """Yields the rows of JSON Lines. A line that does not parse becomes a record with a `parse_error`."""
    for number, line in enumerate(lines, 1):
        if _FILLER.fullmatch(line):
            continue
        place = f"line {number}"
        try:
            yield Record(place, parse_line(line))
        except json.JSONDecodeError as error:
            # The position is left out, so that rows with the same error are counted together.
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            yield Record(place, parse_error=f"not valid JSON: {cause}")
        except ValueError as error:
            yield Record(place, parse_error=f"not valid JSON: {error}")


def document_records(text: str, file_name: str) -> Iterator[Record]:
    """Yields the rows of a document: a list of rows, an object around one such list, or rows one after another."""
    entries = _parse_document(text, file_name)
    values = [entry.value for entry in entries]

    if len(values) == 1 and (rows := _wrapped_rows(values[0])):
        yield from _numbered_records(rows)
    elif values and all(is_message(value) for value in values):
        yield from _numbered_records([values])  # the whole document is one chat
    elif len({entry.line_number for entry in entries}) < len(entries):
        yield from _numbered_records(values)  # rows share lines, so a line number would not identify one
    else:
        for entry in entries:
            yield Record(f"line {entry.line_number}", entry.value)


def _numbered_records(rows: list[Any]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", row)


def _parse_document(text: str, file_name: str) -> list[_TopLevelValue]:
    try:
        return list(_top_level_values(text))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"{file_name} is not valid JSON at {place}: {error.msg.removesuffix(' at')}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{file_name} is nested more than {MAX_DEPTH} deep, or holds an enormous number.") from None


def _top_level_values(text: str) -> Iterator[_TopLevelValue]:
    """Yields each top-level value, and in place of a top-level list, its members."""
    line_number = 1
    previous_start = 0
    is_in_list = False

    position = _skip_filler(text, 0)
    while position < len(text):
        next_bracket = "]" if is_in_list else "["
        if text[position] == next_bracket:
            is_in_list = not is_in_list
            position += 1
        else:
            line_number += text.count("\n", previous_start, position)
            previous_start = position
            value, position = _DECODER.raw_decode(text, position)
            yield _TopLevelValue(line_number, value)
        position = _skip_filler(text, position)

    if is_in_list:
        raise json.JSONDecodeError("the file ends inside its list, so it may have been cut short", text, position)


def _skip_filler(text: str, position: int) -> int:
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def _wrapped_rows(value: Any) -> list[Any] | None:
    """Returns the rows inside an object such as `{"questions": [...]}`, or None if the value is itself a row."""
    if not isinstance(value, dict):
        return None
    members = normalise_keys(value)
    if any(isinstance(members.get(key), str) for key in RECOGNISED):
        return None

    list_keys = [key for key, member in members.items() if isinstance(member, list) and member]
    recognised_keys = [key for key in list_keys if key in RECOGNISED]
    candidate_keys = recognised_keys or list_keys
    if len(candidate_keys) != 1:
        return None

    key = candidate_keys[0]
    rows = members[key]
    is_one_chat = key == TURNS or is_message(rows[0])
    return None if is_one_chat else rows

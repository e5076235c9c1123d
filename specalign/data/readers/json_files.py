"""Rows from JSON Lines, or from one JSON document."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from specalign.data.readers.columns import RECOGNISED, TURNS, by_plain_names, is_message
from specalign.data.readers.records import MAX_DEPTH, Record
from specalign.utils.errors import UserError

_DECODER = json.JSONDecoder(strict=False)
ASIDES = ("//", "#", "```")  # comments, and the fences around JSON that was pasted from a chat
_GAP = re.compile(rf"[\s,\ufeff]*(?:(?:{'|'.join(ASIDES)}).*(?:\n|\Z)[\s,\ufeff]*)*")


def parse_line(line: str) -> Any:
    """Raises `ValueError` if it is not one value. A comma after it is a habit from lists."""
    try:
        return _DECODER.decode(line.strip().lstrip("\ufeff\x1e").removesuffix(","))
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None


def line_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if _GAP.fullmatch(line):
            continue
        try:
            yield Record(f"line {number}", parse_line(line))
        except ValueError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting") if hasattr(error, "msg") else error
            yield Record(f"line {number}", None, f"not valid JSON: {cause}")


def document_records(text: str, name: str) -> Iterator[Record]:
    """A list of rows, an object around one such list, or rows one after another."""
    try:
        values = list(_values(text))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"{name} is not valid JSON at {place}: {error.msg.removesuffix(' at')}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{name} is nested more than {MAX_DEPTH} deep, or holds an enormous number.") from None
    if len(values) == 1 and (rows := _wrapped_rows(values[0][1])):
        return (Record(f"row {number}", row) for number, row in enumerate(rows, 1))
    if values and all(is_message(value) for _, value in values):
        return iter([Record("row 1", [value for _, value in values])])
    is_one_line = len({line for line, _ in values}) < len(values)
    return (Record(f"row {n}" if is_one_line else f"line {line}", row) for n, (line, row) in enumerate(values, 1))


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The top-level values with their line numbers; for a list, its members."""
    position, counted, line, is_in_list = 0, 0, 1, False
    while (position := _skip(text, position)) < len(text):
        if text[position] == ("]" if is_in_list else "["):
            position, is_in_list = position + 1, not is_in_list
            continue
        line, counted = line + text.count("\n", counted, position), position
        value, position = _DECODER.raw_decode(text, position)
        yield line, value
    if is_in_list:
        raise json.JSONDecodeError("the file ends inside its list, so it may have been cut short", text, position)


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _wrapped_rows(value: Any) -> list[Any] | None:
    if not isinstance(value, dict):
        return None
    row = by_plain_names(value)
    lists = {key: rows for key, rows in row.items() if isinstance(rows, list) and rows}
    lists = {key: rows for key, rows in lists.items() if key in RECOGNISED} or lists
    if len(lists) != 1 or any(isinstance(row.get(key), str) for key in RECOGNISED):
        return None
    ((key, rows),) = lists.items()
    return None if key == TURNS or is_message(rows[0]) else rows

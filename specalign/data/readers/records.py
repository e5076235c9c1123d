"""Defines a raw row, as every file reader yields it, and the limits on its size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from specalign.utils.errors import UserError, require

MAX_ROW_CHARACTERS = 16 << 20  # about four million tokens
MAX_DEPTH = 64  # of nested lists and objects


@dataclass(frozen=True)
class Record:
    """Holds one row as its file has it, or the reason why it could not be parsed."""

    place: str  # such as "line 12"
    value: Any = None
    parse_error: str | None = None


def columnar_records(rows: Iterable[Any]) -> Iterator[Record]:
    """Numbers rows that were stored in Arrow, which gives each object every key that the same field has in any row."""
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", _without_nulls(row))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        return [_without_nulls(member) for member in value]
    return value


def check_size_and_encoding(value: Any) -> None:
    """Refuses a value that is too long or too deeply nested, or that has bytes which could not be decoded."""
    level = [value]  # the items at one depth
    num_characters = 0
    for _ in range(MAX_DEPTH):
        texts = [item for item in level if isinstance(item, str)]
        num_characters += sum(map(len, texts))
        require(num_characters <= MAX_ROW_CHARACTERS, f"it has more than {MAX_ROW_CHARACTERS:,} characters")
        try:
            "".join(texts).encode()  # undecodable bytes were read as surrogates, which fail here
        except UnicodeEncodeError:
            raise UserError("some of its bytes are not text in the encoding that the file is read in") from None

        level = [child for item in level for child in _children(item)]
        if not level:
            return
    raise UserError(f"it is nested more than {MAX_DEPTH} deep")


def _children(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    return item if isinstance(item, list) else []

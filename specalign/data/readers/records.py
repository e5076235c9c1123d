"""Defines a raw row, as every file reader yields it, and the limits on its size."""

from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 16 << 20  # about four million tokens
MAX_DEPTH = 64  # of nested lists and objects


@dataclass(frozen=True)
class Record:
    """Holds one row as its file has it, or the reason why it could not be parsed."""

    place: str  # such as "line 12"
    value: Any = None
    parse_error: str | None = None

"""Reads lists and objects that are stored as text, as in a table's cell or a log's field."""

import ast
import json
from contextlib import suppress
from typing import Any

from specalign.data.readers.columns import Row, normalise_keys, role_of
from specalign.utils.errors import UserError

_STARTS = ("[", "{")
_STARTS_IF_ENCODED_TWICE = ('"[{', '"{')


def parse_embedded(value: Any, field_name: str) -> Any:
    """Parses a list or an object that is stored as text. Other values are returned unchanged."""
    parsed = parse_if_embedded(value)
    if isinstance(parsed, str) and parsed.lstrip().startswith(_STARTS):
        raise UserError(f"{field_name} is not valid JSON")
    return parsed


def parse_if_embedded(value: Any) -> Any:
    """Does what `parse_embedded` does, but leaves text that does not parse as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith(_STARTS_IF_ENCODED_TWICE):
        with suppress(ValueError):
            text = json.loads(text)

    if text.startswith(_STARTS):
        # pandas writes such a cell as a Python literal.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return value


def as_object(value: Any) -> Row:
    """Returns the fields of an object, which may be stored as text, by normalised name. Other values have none."""
    value = parse_if_embedded(value)
    return normalise_keys(value) if isinstance(value, dict) else {}


def is_turn_list(value: Any) -> bool:
    """Returns whether the value is a list with a chat message in it. A Responses request has other items as well."""
    return isinstance(value, list) and any(map(role_of, value))

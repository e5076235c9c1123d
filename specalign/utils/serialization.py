"""Builds nested dataclasses from parsed JSON. `dataclasses.asdict` goes the other way.

The decoder reads manifests, and must import with nothing but torch, transformers and peft. That rules out pydantic.
"""

import dataclasses
import types
import typing
from typing import Any, TypeVar

from specalign.utils.errors import require

T = TypeVar("T")


def from_json(cls: type[T], data: Any, where: object) -> T:
    """Builds the dataclass `cls` from the keys of `data` that are its fields. `where` names the file in errors."""
    remedy = "Restore the file, or build it again."
    require(isinstance(data, dict), f"{where} has {data!r:.40} in place of an object. {remedy}")

    hints = typing.get_type_hints(cls)
    values = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.name in data:
            values[field.name] = _convert(hints[field.name], data[field.name], where)
            continue
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(has_default, f"{where} lacks the key {field.name!r}. {remedy}")
    return cls(**values)


def _convert(hint: Any, value: Any, where: object) -> Any:
    """Builds the dataclasses inside `X | None`, `list[X]` and `dict[str, X]`. Any other value stays as it is."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)

    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, where) for key, item in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_json(hint, value, where)
    return value

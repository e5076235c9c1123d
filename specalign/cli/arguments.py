"""Quotes a path or a text as the shell handed it over, so that Hydra's override grammar reads it back unchanged.

A value that Hydra already reads as the user meant, such as a quoted one, `null` or a sweep, is left alone.
"""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from specalign.config.schema import full_schema
from specalign.utils.command_line import escape_interpolation, quote_for_hydra

_PATH_NAMES = ("run_dir", "path", "model", "warm_start", "command")  # the last parts of the keys that take a path
# Hydra wants ++ before an override that adds a key to a mapping.
_FREE_MAPPING = re.compile(r"(data|eval)\.template_kwargs(\..+)?")
# A comma inside quotes or inside ${...} does not end a value of a sweep.
_SWEEP_VALUE = re.compile(r"""\s*"(?:\\.|[^"])*"(?=,|$)|\s*'(?:\\.|[^'])*'(?=,|$)|(?:\$\{[^}]*\}|\\,|[^,])+""")


def for_hydra(arguments: Sequence[str], is_sweep: bool = False) -> list[str]:
    """Returns the arguments as Hydra should get them. Applying it twice changes nothing more."""
    return [_convert(argument, is_sweep) for argument in arguments]


def _convert(argument: str, is_sweep: bool) -> str:
    prefixed_key, _, value = argument.partition("=")
    key = prefixed_key.lstrip("+")
    if _FREE_MAPPING.fullmatch(key):
        is_text = key.count(".") > 1 and parse_override(argument) is None
        return f"++{key}={quote_for_hydra(value) if is_text else value}"
    if key not in _text_keys() or not value:
        return argument
    return f"{prefixed_key}={_convert_value(value, key.rpartition('.')[2] in _PATH_NAMES, is_sweep)}"


def _convert_value(value: str, is_path: bool, is_sweep: bool) -> str:
    # os.path's version returns False, where Path's would raise, for a name that is too long.
    if is_path and value != "null" and os.path.exists(_expand_home(value)):  # noqa: PTH110
        return quote_for_hydra(escape_interpolation(_expand_home(value)))

    override = parse_override(f"key={value}")
    is_function = override is not None and override.is_sweep_override() and re.match(r"\w+\(", value)
    if is_sweep and is_function:
        return value
    if is_sweep and len(parts := _SWEEP_VALUE.findall(value)) > 1:
        return ",".join(_convert_value(part.strip(), is_path, is_sweep=False) for part in parts)

    if _is_read_as_meant(override, value, is_path):
        return value
    return quote_for_hydra(_expand_home(value) if is_path else value)


def _is_read_as_meant(override: Override | None, text: str, is_path: bool) -> bool:
    if override is None or override.is_sweep_override():
        return False

    value = override.value()
    if isinstance(value, list | dict):
        return False
    # As a number, the folder 007 would become 7.
    return not is_path or value is None or isinstance(value, str) or str(value) == text


def parse_override(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except HydraException:
        return None


def _expand_home(path: str) -> str:
    """Only some shells expand ~ after an equals sign. A name such as ~$draft.csv stays as it is."""
    return str(Path(path).expanduser()) if path == "~" or path.startswith("~/") else path


@functools.cache
def _text_keys() -> frozenset[str]:
    return frozenset(_text_keys_of(full_schema()))


def _text_keys_of(section: Any) -> list[str]:
    keys = []
    types = get_type_hints(section)
    for field in fields(section):
        field_type = types[field.name]
        if is_dataclass(field_type):
            keys += [f"{field.name}.{key}" for key in _text_keys_of(field_type)]
        elif field_type in (str, str | None):
            keys.append(field.name)
    return keys

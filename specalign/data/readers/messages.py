"""Converts the messages and tool calls of a row to OpenAI's chat format.

A `UserError` from this module is the reason for skipping the row.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from specalign.data.readers.columns import MEDIA, ROLE_BY_SPEAKER, Row, normalise_keys, normalise_name
from specalign.data.readers.embedded import parse_embedded
from specalign.utils.errors import require

Message = dict[str, Any]

_CONTENT_KEYS = ("content", "value", "text", "parts")
_PART_TEXT_KEYS = ("text", "value", "content")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")  # as a message's key, or as the type of a part
# A file, an address or encoded data. Other text in such a column is a blank of some kind, or a container's image.
_MEDIA_TEXT = re.compile(r"\.[a-z][a-z0-9]{2,3}(?:$|['\"])|^(?:data|https?):|[\w+/]{100}", re.IGNORECASE)
_MAX_CHARACTERS_SHOWN = 30  # of an unknown role or type, in an error message


class Content(NamedTuple):
    """Holds the text of a message, and any reasoning that was among its parts."""

    text: str
    reasoning: str


def to_message(turn: Any) -> Message:
    """Converts one turn, in OpenAI's or ShareGPT's format."""
    require(isinstance(turn, dict), "a message is not an object")
    turn = normalise_keys(turn)
    speaker = normalise_name(str(turn.get("role", turn.get("from"))))
    require(speaker in ROLE_BY_SPEAKER, f"a message has the unknown role {speaker[:_MAX_CHARACTERS_SHOWN]}")
    require_text_only(turn)

    raw_content = _first_value(turn, _CONTENT_KEYS)
    calls = parse_embedded(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
    if speaker == "function_call":
        # In ShareGPT, a call is the content of a turn with this speaker.
        calls = parse_embedded(raw_content, "a function call")
        raw_content = ""
    require(raw_content is not None or calls, "a message has no content")
    content = to_content(raw_content, "a message's content")

    message: Message = {"role": ROLE_BY_SPEAKER[speaker], "content": content.text}
    for key in ("name", "tool_call_id"):
        if key in turn:
            message[key] = turn[key]
    if reasoning := content.reasoning or first_text(turn, _REASONING_NAMES):
        message["reasoning_content"] = reasoning
    if calls:
        call_list = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_to_tool_call(call) for call in call_list]
    return message


def to_content(content: Any, field_name: str) -> Content:
    """Converts a text or a list of typed parts. `field_name` is for error messages."""
    if content is None:
        return Content(text="", reasoning="")
    if not isinstance(content, list):
        return Content(text=to_text(content, field_name), reasoning="")

    texts = []
    reasonings = []
    for raw_part in content:
        part = normalise_keys(raw_part) if isinstance(raw_part, dict) else {"text": raw_part}
        part_type = str(part.get("type", "text"))
        require(
            part_type in (*_TEXT_PART_TYPES, *_REASONING_NAMES),
            f"a message has a part of the type {part_type[:_MAX_CHARACTERS_SHOWN]}, which is not text",
        )
        text = to_text(_first_value(part, [part_type, *_PART_TEXT_KEYS]), "a content part")
        if part_type in _TEXT_PART_TYPES:
            texts.append(text)
        else:
            reasonings.append(text)
    return Content(text="\n".join(texts), reasoning="\n".join(reasonings))


def require_text_only(fields: Row) -> None:
    """Refuses a row or a message that keeps an image, a video or a sound beside its text."""
    for name in MEDIA:
        value = fields.get(name)
        is_filled = _MEDIA_TEXT.search(value) if isinstance(value, str) else value and not is_nan(value)
        require(not is_filled, f"it has {name}, and only text is read")


def _first_value(fields: Row, names: Iterable[str]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _to_tool_call(call: Any) -> dict[str, Any]:
    require(isinstance(call, dict), "a tool call has no name")
    function = call.get("function") or call
    require(isinstance(function, dict) and isinstance(function.get("name"), str), "a tool call has no name")

    arguments: Any = function.get("arguments") or {}
    # Templates expect an object. Arguments that are not valid JSON stay the text that the model wrote.
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)

    id_field = {"id": call["id"]} if call.get("id") else {}
    return id_field | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def to_text(value: Any, field_name: str) -> str:
    """Returns a string or a number as text, and refuses anything else."""
    require(type(value) in (str, int, float) and not is_nan(value), f"{field_name} is not text")
    return str(value)


def first_text(row: dict[str, Any], names: Iterable[str]) -> str | None:
    """Returns the first of the named values that is text and not blank. Values of other types are ignored."""
    for name in names:
        value = row.get(name)
        if type(value) in (str, int) and str(value).strip():
            return str(value)
    return None


def is_nan(value: Any) -> bool:
    """Returns whether the value is NaN, which pandas writes for an empty cell. Only NaN differs from itself."""
    return value != value

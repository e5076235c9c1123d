"""Converts a row in any of the usual layouts (OpenAI, ShareGPT, Alpaca, MT-Bench or a bare prompt) to a chat.

A `UserError` from this module is the reason for skipping the row.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.columns import is_message, normalise_keys, normalise_name
from specalign.data.readers.messages import (
    Message,
    first_text,
    is_nan,
    parse_embedded,
    to_content,
    to_message,
    to_text,
    to_tools,
)
from specalign.data.readers.records import MAX_DEPTH, MAX_ROW_CHARACTERS
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, require

_EMBEDDED_CHAT_START = re.compile(r"\s*\[\s*\{\s*.(role|from|content|value)\b")  # a list of messages, stored as text
_MAX_COLUMNS_SHOWN = 12  # in an error message


@dataclass(frozen=True)
class Chat:
    """Holds one row in OpenAI's chat format."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    category: str | None
    warning: str | None  # set if the wrong column may have been taken as the prompt


def to_chat(value: Any, source: DataSource) -> Chat:
    """Converts the value of a record, and checks that it holds a prompt."""
    row = _to_row(value, source)
    column = _prompt_column(row, source)
    messages = _messages(row, column, source)
    tools = to_tools(row.get("tools") or row.get("functions"))

    roles = [message["role"] for message in messages if message["role"] not in ("system", "developer")]
    require("user" in roles, "no user turn")
    require(roles[0] == "user", f"it opens with a turn of the {roles[0]}")

    system_prompt = _first_content(row, columns.SYSTEMS)
    if system_prompt and messages[0]["role"] == "user":
        messages.insert(0, {"role": "system", "content": system_prompt})

    category = first_text(row, ["category"])
    _check_size_and_encoding([messages, tools, category])
    if category:
        category = category.strip().casefold()
    return Chat(messages, tools, category, warning=_column_warning(row, column, source))


def _to_row(value: Any, source: DataSource) -> dict[str, Any]:
    """Returns the value as a dict by normalised column name."""
    require(source.column or not is_message(value), f"it is one message; name its text with {source.section}.column")
    row = normalise_keys(value) if isinstance(value, dict) else {normalise_name(source.column or "prompt"): value}

    # OpenAI's batch format wraps each request in `body`.
    if isinstance(row.get("body"), dict):
        row |= normalise_keys(row["body"])
    # In a request to OpenAI's Responses API, `instructions` is the system prompt.
    if isinstance(row.get("instructions"), str) and _is_message_list(row.get("input")):
        row["system"] = row.pop("instructions")
    return row


def _prompt_column(row: dict[str, Any], source: DataSource) -> str:
    """Returns the name of the column that holds the prompt or the chat."""
    shown_columns = sorted(row)[:_MAX_COLUMNS_SHOWN]
    if source.column:
        column = normalise_name(source.column)
        require(column in row, f"nothing in the column {source.column}, among {shown_columns}")
        return column

    for names in (columns.MULTI_TURN, columns.PROMPTS, columns.FALLBACK_PROMPTS):
        present = [name for name in names if name in row]
        filled = [name for name in present if row[name] not in ("", [])]
        if len({str(row[name]) for name in filled}) > 1:
            raise UserError(f"both {' and '.join(filled)} could be the prompt; name one with {source.section}.column")
        if filled:
            return filled[0]
        # Beside an empty prompt column, a column such as `input` is not the prompt.
        if present and names is columns.PROMPTS:
            raise UserError("the prompt is empty")

    require(row.keys().isdisjoint(columns.RECOGNISED), "the prompt is empty")
    raise UserError(f"no known column among {shown_columns}; name the prompts' with {source.section}.column")


def _column_warning(row: dict[str, Any], column: str, source: DataSource) -> str | None:
    if source.column or column not in columns.FALLBACK_PROMPTS:
        return None
    unknown_columns = row.keys() - columns.KNOWN_EXTRAS - {column}
    if not unknown_columns:
        return None
    return f"the column {column} is taken as the prompt; name another with {source.section}.column"


def _messages(row: dict[str, Any], column: str, source: DataSource) -> list[Message]:
    """Returns the row's messages, with its answer if it has one."""
    value = row[column]
    is_multi_turn = column in columns.MULTI_TURN
    if is_multi_turn or (isinstance(value, str) and _EMBEDDED_CHAT_START.match(value)):
        value = parse_embedded(value, column)
    require(not isinstance(value, dict), f"{column} is an object, not text; from pandas, save with orient='records'")

    if not isinstance(value, list):
        prompt = _prompt_with_context(row, column, value, source)
        return [*_history(row), {"role": "user", "content": prompt}, *_answer(row)]

    if value and all(isinstance(turn, str) for turn in value):
        require(is_multi_turn, f"{column} holds several texts; give each its own row")
        # MT-Bench holds no answers, so its later turns have nothing to follow.
        return _alternating_turns(value[:1] if column == columns.TURNS else value)

    messages = [to_message(turn) for turn in value]
    if not is_multi_turn:
        messages += _answer(row)
    return messages


def _prompt_with_context(row: dict[str, Any], column: str, value: Any, source: DataSource) -> str:
    """Returns the prompt, followed by a column such as Alpaca's `input` unless the user named the prompt's column."""
    context = None
    if not source.column:
        context = _first_content(row, [name for name in columns.CONTEXTS if name != column])

    prompt = to_text(value, column)
    require(prompt.strip(), "the prompt is empty")
    return f"{prompt}\n\n{context}" if context else prompt


def _alternating_turns(texts: list[str]) -> list[Message]:
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def _history(row: dict[str, Any]) -> list[Message]:
    """Returns the earlier turns, which Alpaca keeps as pairs of a question and an answer."""
    pairs = parse_embedded(row.get("history"), "history")
    if not isinstance(pairs, list):
        return []

    messages = []
    for pair in pairs:
        require(isinstance(pair, list) and len(pair) == 2, "history is not a list of question and answer pairs")
        messages += _alternating_turns([to_text(text, "history") for text in pair])
    return messages


def _answer(row: dict[str, Any]) -> list[Message]:
    """Returns the messages in the row's answer column, if it has one."""
    if _is_message_list(row.get("completion")):
        return [to_message(turn) for turn in row["completion"]]
    answer = first_text(row, columns.ANSWERS)
    return [{"role": "assistant", "content": answer}] if answer else []


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _first_content(row: dict[str, Any], names: Iterable[str]) -> str | None:
    """Returns the first of the named values that is not blank.

    Unlike `first_text`, this refuses a value that is not text, because leaving it out would change the prompt.
    """
    for name in names:
        if name in row and not is_nan(row[name]):
            text = to_content(row[name], name).text
            if text.strip():
                return text
    return None


def _check_size_and_encoding(value: Any) -> None:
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

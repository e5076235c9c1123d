"""Converts a row to a chat: a logged request, or a data set's row in any of the usual layouts.

A `UserError` from this module is the reason for skipping the row.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.apis import anthropic, completions, responses
from specalign.data.readers.apis.answers import logged_turns
from specalign.data.readers.apis.completions import RawPrompt
from specalign.data.readers.apis.switches import template_kwargs
from specalign.data.readers.apis.unwrap import unwrap
from specalign.data.readers.columns import Row, is_message, normalise_keys, normalise_name, role_of
from specalign.data.readers.embedded import as_object, is_turn_list, parse_embedded, parse_if_embedded
from specalign.data.readers.messages import (
    Message,
    first_text,
    is_nan,
    require_text_only,
    to_content,
    to_message,
    to_text,
)
from specalign.data.readers.records import check_size_and_encoding
from specalign.data.readers.tools import is_built_in, row_tools, to_function_tool
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, require

_EMBEDDED_CHAT_START = re.compile(r"\s*\[\s*\{\s*.(role|from|content|value)\b")  # a list of messages, stored as text
_MAX_COLUMNS_SHOWN = 12  # in an error message
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Chat:
    """Holds one row in OpenAI's chat format, or as prompts that take no chat template."""

    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    raw_prompts: list[RawPrompt] = field(default_factory=list)  # in place of the three fields above
    answer: Message | None = None  # a logged one, which follows the last message or the first raw prompt
    category: str | None = None
    warnings: list[str] = field(default_factory=list)


def to_chat(value: Any, source: DataSource, keeps_answers: bool = False) -> Chat:
    """Converts the value of a record, and checks that it holds a prompt."""
    require(source.column or not is_message(value), f"it is one message; name its text with {source.section}.column")
    fields = normalise_keys(value) if isinstance(value, dict) else {normalise_name(source.column or "prompt"): value}
    row, was_wrapped, warnings = unwrap(fields, source)
    if was_wrapped:
        source = replace(source, column=None)

    require_text_only(row)
    require(
        "embedding" not in f"{row.get('call_type')} {row.get('method') and row.get('url')}", "it asks for embeddings"
    )
    is_raw = completions.is_request(row, was_wrapped) if source.apply_template is None else not source.apply_template
    chat = _raw_chat(row, source) if is_raw else _templated_chat(row, source)
    if keeps_answers:
        chat = _with_logged_answer(chat, row)

    category = first_text(row, ["category"])
    texts = [prompt for prompt in chat.raw_prompts if isinstance(prompt, str)]
    check_size_and_encoding([chat.messages, chat.tools, chat.template_kwargs, texts, chat.answer, category])
    category = category.strip().casefold() if category else None
    return replace(chat, category=category, warnings=warnings + chat.warnings)


def _raw_chat(row: Row, source: DataSource) -> Chat:
    column = _prompt_column(row, source)
    return Chat(raw_prompts=completions.raw_prompts(row[column], column))


def _templated_chat(row: Row, source: DataSource) -> Chat:
    require(row.get("continue_final_message") is not True, "it continues a turn of the assistant")
    if responses.is_request(row) and normalise_name(source.column or "input") == "input":
        row = row | {"system": row.get("instructions") or row.get("system")}
        source = replace(source, column="input")
    column = _prompt_column(row, source)
    row = _with_listed_tools(row, column)

    messages = _messages(row, column, source)
    require(any(message["role"] == "user" for message in messages), "no user turn")
    system_prompt = _first_content(row | {"system": anthropic.system_prompt(row)}, columns.SYSTEMS)
    # A column may repeat the first message. The instructions of a Responses request come on top of any message.
    has_own = messages[0]["role"] in _SYSTEM_ROLES and not (column == "input" and row.get("instructions"))
    if system_prompt and not has_own:
        messages.insert(0, {"role": "system", "content": system_prompt})

    tools = row_tools(row)
    functions = [to_function_tool(tool) for tool in tools if not is_built_in(tool)]
    warnings = _column_warnings(row, column, source)
    if len(functions) < len(tools):
        warnings.append("a tool that the provider defines, such as web search, is left out")
    if responses.has_stored_turns(row):
        warnings.append("it continues an earlier response, whose turns the request does not hold")
    return Chat(messages, functions or None, template_kwargs(row), warnings=warnings)


def _with_listed_tools(row: Row, column: str) -> Row:
    """Langfuse's LangChain handler logs each tool's definition as a turn of the role `tool`."""
    turns = parse_if_embedded(row[column])
    if not isinstance(turns, list):
        return row

    definitions = [turn for turn in turns if isinstance(turn, dict) and _holds_definition(turn)]
    if not definitions:
        return row
    others = [turn for turn in turns if turn not in definitions]
    return row | {column: others, "tools": [turn["content"] for turn in definitions]}


def _holds_definition(turn: dict[str, Any]) -> bool:
    return turn.get("role") == "tool" and isinstance(turn.get("content"), dict) and "function" in turn["content"]


def _with_logged_answer(chat: Chat, row: Row) -> Chat:
    """Adds the answer beside the prompt. The target writes one in place of an answer that cannot be used."""
    last_turn = chat.messages[-1] if chat.messages else {}
    is_answered = last_turn.get("role") == "assistant"
    # Only a request ends with the start of an answer. In a data set, a column may just repeat the last turn.
    if is_answered and "max_tokens" not in row:
        return chat

    try:
        answers = _to_messages(logged_turns(row))
        answers = [turn for turn in answers if turn["role"] == "assistant"]
        require(len(answers) <= 1, "its logged answer has several messages")
    except UserError as reason:
        messages = chat.messages[:-1] if is_answered else chat.messages
        return replace(chat, messages=messages, warnings=[f"{reason}, so the target writes the answer", *chat.warnings])

    if is_answered and answers and answers[0]["content"] != last_turn["content"]:
        whole = answers[0] | {"content": last_turn["content"] + answers[0]["content"]}
        return replace(chat, messages=[*chat.messages[:-1], whole])
    return replace(chat, answer=answers[0] if answers else None)


def _prompt_column(row: Row, source: DataSource) -> str:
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


def _column_warnings(row: Row, column: str, source: DataSource) -> list[str]:
    if source.column or column not in columns.FALLBACK_PROMPTS:
        return []
    unknown_columns = row.keys() - columns.KNOWN_EXTRAS - {column}
    if not unknown_columns:
        return []
    return [f"the column {column} is taken as the prompt; name another with {source.section}.column"]


def _messages(row: Row, column: str, source: DataSource) -> list[Message]:
    """Returns the messages in the prompt's column, with any that the row keeps before or after them."""
    value = _parse_turns(row[column], column)
    is_multi_turn = column in columns.MULTI_TURN
    require(not isinstance(value, dict), f"{column} is an object, not text; from pandas, save with orient='records'")

    if not isinstance(value, list):
        prompt = _prompt_with_context(row, column, value, source)
        return [*_history(row), {"role": "user", "content": prompt}, *_later_turns(row)]

    if value and all(isinstance(turn, str) for turn in value):
        require(is_multi_turn, f"{column} holds several texts; give each its own row")
        # MT-Bench holds no answers, so its later turns have nothing to follow.
        return _alternating_turns(value[:1] if column == columns.TURNS else value)

    return _to_messages(value) + ([] if is_multi_turn else _later_turns(row))


def _later_turns(row: Row) -> list[Message]:
    """TRL's rows go on in `completion`, which may hold further turns of the user or of a tool."""
    return _to_messages(row["completion"]) if is_turn_list(row.get("completion")) else []


def _parse_turns(value: Any, column: str) -> Any:
    """Returns the value as a list of turns if it stands for one, and otherwise as it is."""
    if column in columns.MULTI_TURN or (isinstance(value, str) and _EMBEDDED_CHAT_START.match(value)):
        value = parse_embedded(value, column)

    parsed = parse_if_embedded(value)
    if isinstance(parsed, list) and parsed:
        if is_turn_list(parsed[0]):
            return parsed[0]  # BFCL has a list for each user turn, and no answers for the later ones to follow
        if all(isinstance(turn, str) and role_of(as_object(turn)) for turn in parsed):
            return [parse_if_embedded(turn) for turn in parsed]
    return parsed if is_turn_list(parsed) else value


def _to_messages(turns: list[Any]) -> list[Message]:
    return [to_message(turn) for turn in anthropic.to_openai_turns(responses.to_openai_turns(turns))]


def _prompt_with_context(row: Row, column: str, value: Any, source: DataSource) -> str:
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


def _history(row: Row) -> list[Message]:
    """Returns the earlier turns, which Alpaca keeps as pairs of a question and an answer."""
    pairs = parse_embedded(row.get("history"), "history")
    if not isinstance(pairs, list):
        return []

    messages = []
    for pair in pairs:
        require(isinstance(pair, list) and len(pair) == 2, "history is not a list of question and answer pairs")
        messages += _alternating_turns([to_text(text, "history") for text in pair])
    return messages


def _first_content(row: Row, names: Iterable[str]) -> str | None:
    """Returns the first of the named values that is not blank.

    Unlike `first_text`, this refuses a value that is not text, because leaving it out would change the prompt.
    """
    for name in names:
        if name in row and not is_nan(row[name]):
            text = to_content(row[name], name).text
            if text.strip():
                return text
    return None

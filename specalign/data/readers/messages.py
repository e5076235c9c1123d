"""From a row in any of the usual forms to OpenAI messages. A `UserError` here is the reason for skipping the row."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.columns import by_plain_names, is_message, plain_name
from specalign.data.readers.records import MAX_DEPTH, MAX_ROW_CHARACTERS
from specalign.data.settings import DataSource
from specalign.utils.errors import UserError, require

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response"], "tool"),
    **{role: role for role in ("system", "developer")},
}
_TEXT_PARTS, _REASONING = ("text", "input_text", "output_text"), ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    category: str | None
    doubt: str | None


def to_chat(value: Any, source: DataSource) -> Chat:
    require(source.column or not is_message(value), f"it is one message; name its text with {source.section}.column")
    row = by_plain_names(value) if isinstance(value, dict) else {plain_name(source.column or "prompt"): value}
    # A request in OpenAI's batch format, and one to its Responses API.
    row |= by_plain_names(row["body"]) if isinstance(row.get("body"), dict) else {}
    if isinstance(row.get("instructions"), str) and _is_chat(row.get("input")):
        row["system"] = row.pop("instructions")
    key = _prompt_column(row, source)
    messages, tools = _messages(row, key, source), _tools(row.get("tools") or row.get("functions"))
    roles = [message["role"] for message in messages if message["role"] not in ("system", "developer")]
    require("user" in roles, "no user turn")
    require(roles[0] == "user", f"it opens with a turn of the {roles[0]}")
    system, category = _first_content(row, columns.SYSTEMS), _first_text(row, ["category"])
    if system and messages[0]["role"] == "user":
        messages.insert(0, {"role": "system", "content": system})
    _require_sound([messages, tools, category])
    doubt = None
    if not source.column and key in columns.LESSER_PROMPTS and row.keys() - columns.HARMLESS - {key}:
        doubt = f"the column {key} is taken as the prompt; name another with {source.section}.column"
    return Chat(messages, tools, category and category.strip().casefold(), doubt)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _messages(row: dict[str, Any], key: str, source: DataSource) -> list[Message]:
    value, holds_turns = row[key], key in (*columns.CHATS, columns.TURNS)
    if holds_turns or (isinstance(value, str) and re.match(r"\s*\[\s*\{\s*.(role|from|content|value)\b", value)):
        value = _nested(value, key)
    require(not isinstance(value, dict), f"{key} is an object, not text; from pandas, save with orient='records'")
    if isinstance(value, list):
        if value and all(isinstance(turn, str) for turn in value):
            require(holds_turns, f"{key} holds several texts; give each its own row")
            # MT-Bench holds no answers, so its later turns have nothing to follow. Elsewhere the speakers alternate.
            turns = value[:1] if key == columns.TURNS else value
            return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return [_message(turn) for turn in value] + ([] if holds_turns else _answer(row))
    context = _first_content(row, [name for name in columns.CONTEXTS if name != key and not source.column])
    require(_text(value, key).strip(), "the prompt is empty")
    prompt = _text(value, key) + (f"\n\n{context}" if context else "")
    return [*_history(row.get("history")), {"role": "user", "content": prompt}, *_answer(row)]


def _prompt_column(row: dict[str, Any], source: DataSource) -> str:
    if source.column:
        require(plain_name(source.column) in row, f"nothing in the column {source.column}, among {sorted(row)[:12]}")
        return plain_name(source.column)
    for names in ((*columns.CHATS, columns.TURNS), columns.PROMPTS, columns.LESSER_PROMPTS):
        present = [name for name in names if name in row]
        filled = [name for name in present if row[name] not in ("", [])]
        if len({str(row[name]) for name in filled}) > 1:
            raise UserError(f"both {' and '.join(filled)} could be the prompt; name one with {source.section}.column")
        if filled:
            return filled[0]
        require(names != columns.PROMPTS or not present, "the prompt is empty")
    require(not row.keys() & columns.RECOGNISED, "the prompt is empty")
    raise UserError(f"no known column among {sorted(row)[:12]}; name the prompts' with {source.section}.column")


def _text(value: Any, key: str) -> str:
    require(type(value) in (str, int, float) and value == value, f"{key} is not text")
    return str(value)


def _first_text(row: dict[str, Any], names: Any) -> str | None:
    texts = (str(row[name]) for name in names if type(row.get(name)) in (str, int))
    return next((text for text in texts if text.strip()), None)


def _first_content(row: dict[str, Any], names: Any) -> str | None:
    """For what belongs to the prompt, and so may not be passed over for its type."""
    # pandas writes an empty cell as NaN, which differs from itself.
    texts = (_content(row[name], name)[0] for name in names if name in row and row[name] == row[name])
    return next((text for text in texts if text.strip()), None)


def _nested(value: Any, key: str) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python writes it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    raise UserError(f"{key} is not valid JSON")


def _answer(row: dict[str, Any]) -> list[Message]:
    if _is_chat(row.get("completion")):
        return [_message(turn) for turn in row["completion"]]
    answer = _first_text(row, columns.ANSWERS)
    return [{"role": "assistant", "content": answer}] if answer else []


def _history(pairs: Any) -> Iterator[Message]:
    """Alpaca's earlier turns."""
    pairs = _nested(pairs, "history")
    for pair in pairs if isinstance(pairs, list) else ():
        require(isinstance(pair, list) and len(pair) == 2, "history is not a list of question and answer pairs")
        yield from (
            {"role": r, "content": _text(t, "history")} for r, t in zip(("user", "assistant"), pair, strict=True)
        )


def _message(turn: Any) -> Message:
    require(isinstance(turn, dict), "a message is not an object")
    turn = by_plain_names(turn)
    speaker = plain_name(str(turn.get("role", turn.get("from"))))
    require(speaker in _ROLES, f"a message has the unknown role {speaker[:30]}")
    content = next((turn[key] for key in ("content", "value", "text") if key in turn), None)
    calls = _nested(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
    if speaker == "function_call":
        content, calls = "", _nested(content, "a function call")
    require(content is not None or calls, "a message has no content")
    text, reasoning = _content(content)
    message = {"role": _ROLES[speaker], "content": text} | {k: turn[k] for k in ("name", "tool_call_id") if k in turn}
    if thought := reasoning or _first_text(turn, _REASONING):
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any, what: str = "a message's content") -> tuple[str, str]:
    """Its text, and any reasoning among its typed parts."""
    if not isinstance(content, list):
        return _text("" if content is None else content, what), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        part = by_plain_names(part) if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        require(kind in (*_TEXT_PARTS, *_REASONING), f"a message has a part of the type {kind[:30]}, which is not text")
        (texts if kind in _TEXT_PARTS else thoughts).append(_text(part.get(kind, part.get("text")), "a content part"))
    return "\n".join(texts), "\n".join(thoughts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    require(isinstance(function, dict) and isinstance(function.get("name"), str), "a tool call has no name")
    assert function is not None
    arguments = function.get("arguments") or {}
    # Templates expect an object. Arguments that are not valid JSON stay the text that the model wrote.
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = _nested(tools, "tools")
    if not tools:
        return None
    tools = [tools] if isinstance(tools, dict) else tools
    require(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "tools is not a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _require_sound(value: Any) -> None:
    level, size = [value], 0
    for _ in range(MAX_DEPTH):
        texts = [item for item in level if isinstance(item, str)]
        size += sum(map(len, texts))
        require(size <= MAX_ROW_CHARACTERS, f"it has more than {MAX_ROW_CHARACTERS:,} characters")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise UserError("some of its bytes are not text in the encoding that the file is read in") from None
        lists = ([*item, *item.values()] if isinstance(item, dict) else item for item in level)
        if not (level := [inner for item in lists if isinstance(item, list) for inner in item]):
            return
    raise UserError(f"it is nested more than {MAX_DEPTH} deep")

"""Adapts OpenAI's Responses API, in which reasoning, tool calls and their results are items beside the messages."""

from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.data.readers.messages import to_content
from specalign.utils.errors import require

ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_DATA_SET_COLUMNS = frozenset([*columns.MULTI_TURN, *columns.PROMPTS, "context"]) - {"instructions"}


def is_request(row: Row) -> bool:
    """Tells a request from a row of Alpaca's kind, which has an `input` too."""
    # An object in `prompt` names a stored template.
    others = {name for name in _DATA_SET_COLUMNS if row.get(name) and isinstance(row[name], str | list)}
    if not row.get("input") or others - ({"conversation"} if has_stored_turns(row) else set()):
        return False
    return "model" in row or is_turn_list(parse_if_embedded(row["input"]))


def has_stored_turns(request: Row) -> bool:
    """Returns whether the request names earlier turns that only the provider has."""
    return bool(request.get("previous_response_id")) or "conv_" in str(request.get("conversation"))[:20]


def switches(request: Row) -> dict[str, Any]:
    effort = as_object(request.get("reasoning")).get("effort")
    return {"reasoning_effort": effort} if effort else {}


def to_openai_turns(items: list[Any]) -> list[Any]:
    """Joins the items of each assistant turn into one message. A list of messages alone is unchanged."""
    if all(_type_of(item) == "message" for item in items):
        return items

    turns: list[Any] = []
    for item in items:
        item_type = _type_of(item)
        require(item_type in ITEM_TYPES, f"it has an item of the type {item_type[:30]}, which only OpenAI can resolve")

        if item_type == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output") or ""})
        elif item_type == "function_call":
            turn = _open_assistant_turn(turns, may_have_text=True)
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            turn["tool_calls"] = [*(turn.get("tool_calls") or ()), call]
        elif item_type == "reasoning":
            content = to_content(item.get("content") or item.get("summary"), "a reasoning item")
            _open_assistant_turn(turns, may_have_text=False)["reasoning_content"] = content.text
        elif _is_assistant(item):
            _open_assistant_turn(turns, may_have_text=False).update(item)
        else:
            turns.append(item)
    return turns


def _open_assistant_turn(turns: list[Any], may_have_text: bool) -> dict[str, Any]:
    """Returns the last turn if the next item continues it, and otherwise appends a new one."""
    if not (turns and _is_assistant(turns[-1]) and (may_have_text or not turns[-1].get("content"))):
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _is_assistant(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "assistant"


def _type_of(item: Any) -> str:
    if not isinstance(item, dict) or columns.is_message(item):
        return "message"
    return str(item.get("type") or "message")

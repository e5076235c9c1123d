"""Adapts Anthropic's Messages API, as vLLM's /v1/messages does."""

from typing import Any

from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import as_object, parse_if_embedded

_OWN_BLOCK_TYPES = ("tool_use", "tool_result", "redacted_thinking")
# Claude Code starts its system prompt with a block for billing, which the server drops.
_BILLING_BLOCK = "x-anthropic-billing-header"


def to_openai_turns(turns: list[Any]) -> list[Any]:
    """Turns `tool_use` blocks into tool calls, and `tool_result` blocks into tool turns. Other turns are unchanged."""
    return [converted for turn in turns for converted in _convert_turn(turn)]


def system_prompt(request: Row) -> Any:
    """Returns the request's `system`, with its blocks joined if it has any."""
    blocks = parse_if_embedded(request.get("system"))
    if not (isinstance(blocks, list) and all(_type_of(block) == "text" for block in blocks)):
        return request.get("system")
    texts = [str(block.get("text", "")) for block in blocks]
    return "".join(text for text in texts if not text.startswith(_BILLING_BLOCK))


def switches(request: Row) -> dict[str, Any]:
    """Returns the template switches that the request's reasoning settings stand for."""
    found: dict[str, Any] = {}
    if effort := as_object(request.get("output_config")).get("effort"):
        found["reasoning_effort"] = effort
    mode = as_object(request.get("thinking")).get("type")
    if mode in ("enabled", "disabled"):
        found["enable_thinking"] = mode == "enabled"
    return found


def _convert_turn(turn: Any) -> list[Any]:
    blocks = turn.get("content") if isinstance(turn, dict) else None
    if not isinstance(blocks, list) or not any(_type_of(block) in _OWN_BLOCK_TYPES for block in blocks):
        return [turn]

    results = [
        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content") or ""}
        for block in blocks
        if _type_of(block) == "tool_result"
    ]
    calls = [
        {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
        for block in blocks
        if _type_of(block) == "tool_use"
    ]
    others = [block for block in blocks if _type_of(block) not in _OWN_BLOCK_TYPES]
    if results and not others:
        return results
    return [*results, turn | {"content": others, "tool_calls": calls}]


def _type_of(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None

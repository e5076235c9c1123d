"""Reads the answer that a row has logged: a text, a message, or the whole response of one of the APIs."""

import re
from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.apis import responses
from specalign.data.readers.columns import Row, role_of
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.utils.errors import UserError, require

_COLUMNS = (*columns.ANSWERS, "response_body", "outputs")
_CUT_OFF_REASONS = ("length", "max_tokens", "content_filter")
_EVENT_STREAM = re.compile(r"\s*(data: \{|event: \w)")
# Finds a response that does not parse: JSON that a logger has cut short, or the `repr` of a client's object.
_BROKEN_RESPONSE = re.compile(
    r"""\A\W*\{.*"(choices":\s*\[\s*\{|role":\s*"assistant"|object":\s*"(chat|response|text_))|\A[A-Z]\w+\(id=['"]""",
    re.DOTALL,
)
_BLOCK_TYPES = ("text", "thinking", "tool_use")
_NUM_CHARACTERS_SEARCHED = 1000


def logged_turns(row: Row) -> list[Any]:
    """Returns the turns of the row's answer, in its API's form. A `UserError` says why the answer cannot be kept."""
    for name in _COLUMNS:
        value = row.get(name)
        if turns := _turns_of(parse_if_embedded(value)):
            return turns
        if type(value) in (str, int) and str(value).strip():
            require(not _EVENT_STREAM.match(str(value)), "its logged answer is a stream of events")
            require(
                not _BROKEN_RESPONSE.search(str(value)[:_NUM_CHARACTERS_SEARCHED]),
                "its logged answer is not valid JSON",
            )
            return [{"role": "assistant", "content": str(value)}]
        if isinstance(value, dict | list) and value:
            raise UserError("its logged answer is in no known form")
    return []


def _turns_of(response: Any) -> list[Any]:
    """Returns no turns for a value that is not a response, such as an answer that is itself JSON."""
    if isinstance(response, list):
        types = [as_object(item).get("type") for item in response]
        if types and all(block_type in _BLOCK_TYPES for block_type in types):
            return [{"role": "assistant", "content": response}]
        has_items = any(item_type in responses.ITEM_TYPES for item_type in types)
        return response if has_items or is_turn_list(response) else []

    fields = as_object(response)
    is_failure = "message" in as_object(fields.get("error")) and fields.keys() <= {"error", "type", "request_id"}
    require(not is_failure and fields.get("object") != "error", "its logged answer is an error")
    if turns := "body" in fields and _turns_of(parse_if_embedded(fields["body"])):
        return turns  # of a batch's result, or of an HTTP response

    choices = fields.get("choices")
    choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
    fields = choice or fields
    is_cut_off = fields.get("finish_reason", fields.get("stop_reason")) in _CUT_OFF_REASONS
    require(not is_cut_off and not fields.get("incomplete_details"), "its logged answer was cut off")

    if role_of(fields) and not fields.keys().isdisjoint(["content", "value", "tool_calls", "function_call"]):
        return [fields]
    if role_of(fields.get("message")):
        return [fields["message"]]
    if choice and isinstance(fields.get("text"), str):
        return [{"role": "assistant", "content": fields["text"]}]
    return _turns_of(fields["output"]) if isinstance(fields.get("output"), list) else []

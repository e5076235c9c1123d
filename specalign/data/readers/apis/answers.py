"""Reads the answer that a row has logged: a text, a message, or the whole response of one of the APIs."""

import re
from typing import Any

from specalign.data.readers import columns
from specalign.data.readers.apis import responses
from specalign.data.readers.columns import Row, is_message
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.utils.errors import UserError, require

_COLUMNS = (*columns.ANSWERS, "response_body", "outputs")
_CUT_OFF_REASONS = ("length", "max_tokens", "content_filter")
_EVENT_STREAM = re.compile(r"\s*(data: \{|event: \w)")
# Finds a response that does not parse, as when a logger has cut it short.
_RESPONSE_KEY = re.compile(
    r'\A\W*\{.*"(choices":\s*\[\s*\{|role":\s*"assistant"|object":\s*"(chat|response|text_))', re.DOTALL
)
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
                not _RESPONSE_KEY.search(str(value)[:_NUM_CHARACTERS_SEARCHED]), "its logged answer is not valid JSON"
            )
            return [{"role": "assistant", "content": str(value)}]
        if isinstance(value, dict | list) and value:
            raise UserError("its logged answer is in no known form")
    return []


def _turns_of(response: Any) -> list[Any]:
    """Returns no turns for a value that is not a response, such as an answer that is itself JSON."""
    if isinstance(response, list):
        has_items = any(as_object(item).get("type") in responses.ITEM_TYPES for item in response)
        return response if has_items or is_turn_list(response) else []

    fields = as_object(response)
    is_failure = "error" in fields and fields.keys() <= {"error", "type", "request_id"}
    require(not is_failure and fields.get("object") != "error", "its logged answer is an error")
    if "body" in fields and "status_code" in fields:
        return _turns_of(fields["body"])  # a batch's result

    if isinstance(choices := fields.get("choices"), list) and choices and isinstance(choices[0], dict):
        fields = as_object(choices[0])
    is_cut_off = fields.get("finish_reason", fields.get("stop_reason")) in _CUT_OFF_REASONS
    require(not is_cut_off and not fields.get("incomplete_details"), "its logged answer was cut off")

    if is_message(fields) and not fields.keys().isdisjoint(["content", "value", "tool_calls", "function_call"]):
        return [fields]
    if is_message(fields.get("message")):
        return [fields["message"]]
    if choices and isinstance(fields.get("text"), str):
        return [{"role": "assistant", "content": fields["text"]}]
    return _turns_of(fields["output"]) if isinstance(fields.get("output"), list) else []

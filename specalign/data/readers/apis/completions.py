"""Adapts OpenAI's completions API, whose prompt reaches the model without a chat template."""

from typing import Any

from specalign.data.readers.apis.parameters import has_request_fields
from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.data.readers.messages import to_text
from specalign.utils.errors import require

RawPrompt = str | list[int]


def is_request(row: Row, was_wrapped: bool) -> bool:
    """Tells a request from a data set's row, whose `prompt` is a user's turn."""
    if "text_completion" in str(row.get("call_type")):
        return True
    has_chat_fields = any(row.get(name) for name in ("messages", "input", "system", "tools"))
    if has_chat_fields or not row.get("prompt") or is_turn_list(parse_if_embedded(row["prompt"])):
        return False
    if str(row.get("url")).endswith("/completions") and not str(row["url"]).endswith("chat/completions"):
        return True
    if as_object(row.get("response")).get("object") == "text_completion":
        return True
    return was_wrapped or has_request_fields(row)


def raw_prompts(value: Any, field_name: str) -> list[RawPrompt]:
    """Returns the prompts of one request: a text or a list of token ids, or a list of either."""
    # LiteLLM logs a completion's prompt as one message.
    if is_turn_list(value):
        require(len(value) == 1, f"{field_name} holds messages, which need the chat template")
        value = as_object(value[0]).get("content")

    values = value if isinstance(value, list) and not _is_token_ids(value) else [value]
    prompts = [prompt if _is_token_ids(prompt) else to_text(prompt, field_name) for prompt in values]
    require(all(prompts), "the prompt is empty")
    return prompts


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)

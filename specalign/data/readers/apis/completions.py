"""Adapts OpenAI's completions API, whose prompt reaches the model without a chat template."""

from typing import Any

from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.data.readers.messages import to_text
from specalign.utils.errors import require

RawPrompt = str | list[int]

# A data set may have a column `model` or `temperature`, but it would not have one of these beside `model`.
_OWN_PARAMETERS = frozenset(["max_tokens", "echo", "suffix", "best_of", "add_special_tokens"])
_SHARED_PARAMETERS = frozenset(
    ["model", "prompt", "temperature", "top_p", "top_k", "n", "seed", "stop", "stream", "logprobs", "user"]
)


def is_request(row: Row) -> bool:
    """Tells a request from a data set's row, whose `prompt` is a user's turn."""
    if "text_completion" in str(row.get("call_type")):
        return True
    if "prompt" not in row or row.get("messages") or is_turn_list(parse_if_embedded(row["prompt"])):
        return False
    if str(row.get("url")).endswith("/completions") and not str(row["url"]).endswith("chat/completions"):
        return True
    if as_object(row.get("response")).get("object") == "text_completion":
        return True
    return "model" in row and (row.keys() <= _SHARED_PARAMETERS or not _OWN_PARAMETERS.isdisjoint(row))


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

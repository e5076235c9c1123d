"""Tells a request whose prompt is plain text from a data set's row, by its other fields."""

from specalign.data.readers.columns import Row

# A data set may have a column `model` or `temperature`, but it would not have one of these beside `model`.
_ONLY_IN_REQUESTS = frozenset(
    [
        "add_special_tokens",
        "best_of",
        "echo",
        "frequency_penalty",
        "logit_bias",
        "max_output_tokens",
        "max_tokens",
        "presence_penalty",
        "previous_response_id",
        "stream_options",
        "suffix",
    ]
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "n", "seed", "stop", "logprobs")
_OF_RESPONSES = ("instructions", "tools", "tool_choice", "reasoning", "text", "store", "metadata", "conversation")
_IN_REQUESTS = frozenset(["model", "prompt", "input", "stream", "user", "chat_template_kwargs", *_SAMPLING])


def has_request_fields(fields: Row, has_model: bool = False) -> bool:
    """`has_model` says that the model is named outside these fields."""
    allowed = _IN_REQUESTS.union(_OF_RESPONSES) if "input" in fields else _IN_REQUESTS
    has_model = has_model or "model" in fields
    return has_model and (fields.keys() <= allowed or not _ONLY_IN_REQUESTS.isdisjoint(fields))

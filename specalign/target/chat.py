"""From chat messages to the token ids that the model reads, and where its turn ends."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from specalign.utils.errors import UserError, first_line

_STOPPED_CLOCK = "{% macro strftime_now(format) %}2000-01-01{% endmacro %}"


def render_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    thinking: bool | None = None,
    *,
    is_finished: bool = False,
    stop_clock: bool = False,
) -> str:
    """The prompt for the next assistant turn, unless `is_finished`. Without a template, the turns' texts are joined."""
    try:
        if not tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        template = _STOPPED_CLOCK + tokenizer.get_chat_template(tools=tools) if stop_clock else None
        # Templates know the switch under either name.
        switch = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        return tokenizer.apply_chat_template(
            list(messages),
            tools,
            chat_template=template,
            add_generation_prompt=not is_finished,
            tokenize=False,
            **switch,
        )
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise UserError(f"the chat template rejects these messages ({first_line(error)[:150]})") from error


def tokenize_chat(tokenizer: Any, text: str) -> list[int]:
    # A template has already written any BOS token. The caller checks the length.
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    return tokenize_chat(tokenizer, render_chat(tokenizer, messages))


def through_first_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stop_ids), tokens)

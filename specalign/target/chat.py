"""Turns chat messages into the model's token ids, and cuts an answer at its stop token."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from specalign.utils.errors import UserError, first_line

# Put before a chat template, this replaces the function through which the template reads today's date.
_FIXED_DATE_MACRO = "{% macro strftime_now(format) %}2000-01-01{% endmacro %}"


def render_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    thinking: bool | None = None,
    *,
    is_finished: bool = False,
    stop_clock: bool = False,
) -> str:
    """Applies the chat template to the messages. Without a template, their texts are joined by blank lines.

    The text ends with the start of the next assistant turn, unless `is_finished`. With `stop_clock`, a template that
    writes today's date writes a fixed one, so that the text is the same on any day.
    """
    try:
        if not tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)

        template = None
        if stop_clock:
            template = _FIXED_DATE_MACRO + tokenizer.get_chat_template(tools=tools)

        template_variables = {}
        if thinking is not None:
            # Templates differ in which of the two names they read.
            template_variables = {"enable_thinking": thinking, "thinking": thinking}

        return tokenizer.apply_chat_template(
            list(messages),
            tools,
            chat_template=template,
            add_generation_prompt=not is_finished,
            tokenize=False,
            **template_variables,
        )
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise UserError(f"the chat template rejects these messages ({first_line(error)[:150]})") from error


def tokenize_chat(tokenizer: Any, text: str) -> list[int]:
    """Tokenizes the output of `render_chat`. The caller checks the length, so the tokenizer's warning is off."""
    # A chat template has already written any BOS token.
    add_special_tokens = not tokenizer.chat_template
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Returns the token ids of the prompt for the next assistant turn."""
    return tokenize_chat(tokenizer, render_chat(tokenizer, messages))


def through_first_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    """Returns the tokens up to and including the first stop token, or all of them if there is none."""
    for index, token in enumerate(tokens):
        if token in stop_ids:
            return tokens[: index + 1]
    return tokens

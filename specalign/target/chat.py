"""Turns chat messages into the model's token ids, and cuts an answer at its stop token."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from specalign.utils.errors import UserError, first_line

# Put before a chat template, this replaces the function through which the template reads today's date.
_FIXED_DATE_MACRO = "{% macro strftime_now(format) %}2000-01-01{% endmacro %}"

# A long text is measured in pieces of this many characters. Cutting it there adds at most a few tokens a piece.
_PIECE_CHARACTERS = 1 << 15
_MAX_TOKENS_ADDED_BY_A_CUT = 16


def render_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    switches: Mapping[str, Any] | None = None,
    *,
    is_finished: bool = False,
    stop_clock: bool = False,
) -> str:
    """Applies the chat template to the messages. Without a template, their texts are joined by blank lines.

    `switches` are further variables for the template.

    The text ends with the start of the next assistant turn, unless `is_finished`. With `stop_clock`, a template that
    writes today's date writes a fixed one, so that the text is the same on any day.
    """
    try:
        if not tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)

        template = None
        if stop_clock:
            template = _FIXED_DATE_MACRO + tokenizer.get_chat_template(tools=tools)

        options = {"chat_template": template, "add_generation_prompt": not is_finished, "tokenize": False}
        try:
            return tokenizer.apply_chat_template(list(messages), tools, **options, **(switches or {}))
        except TypeError:
            # DeepSeek's template joins a call's arguments to a string, where most templates expect an object.
            with_json = [_with_arguments_as_json(message) for message in messages]
            return tokenizer.apply_chat_template(with_json, tools, **options, **(switches or {}))
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise UserError(f"the chat template rejects these messages ({first_line(error)[:150]})") from error


def _with_arguments_as_json(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def tokenize_chat(tokenizer: Any, text: str) -> list[int]:
    """Tokenizes the output of `render_chat`. The caller checks the length, so the tokenizer's warning is off."""
    # A chat template has already written any BOS token.
    add_special_tokens = not tokenizer.chat_template
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]


def tokenize_raw(tokenizer: Any, text: str) -> list[int]:
    """Tokenizes a prompt that takes no template. It gets a BOS token as in vLLM, unless it has one."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"]


def cut_beyond(tokenizer: Any, text: str, num_tokens: int) -> str:
    """Returns the text, or a shorter start of it that has more than `num_tokens` tokens.

    Tokenising takes hundreds of bytes for each character, so a huge text must never reach the tokenizer whole.
    """
    if len(text) <= num_tokens:
        return text
    min_tokens = 0
    for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        piece = tokenizer(text[end - _PIECE_CHARACTERS : end], add_special_tokens=False, verbose=False)["input_ids"]
        min_tokens += max(len(piece) - _MAX_TOKENS_ADDED_BY_A_CUT, 0)
        if min_tokens > num_tokens:
            return text[:end]
    return text


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Returns the token ids of the prompt for the next assistant turn."""
    return tokenize_chat(tokenizer, render_chat(tokenizer, messages))


def through_first_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    """Returns the tokens up to and including the first stop token, or all of them if there is none."""
    for index, token in enumerate(tokens):
        if token in stop_ids:
            return tokens[: index + 1]
    return tokens

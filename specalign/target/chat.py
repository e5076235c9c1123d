"""From chat messages to the token ids that the model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from specalign.errors import UserError, summary

_STOPPED_CLOCK = "{% macro strftime_now(format) %}2000-01-01{% endmacro %}"


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]], stop_clock: bool = False) -> list[int]:
    """The prompt for the next assistant turn. Without a chat template, the turns' texts are joined."""
    try:
        if not tokenizer.chat_template:
            return tokenizer("\n\n".join(message["content"] for message in messages))["input_ids"]
        template = _STOPPED_CLOCK + tokenizer.get_chat_template() if stop_clock else None
        text = tokenizer.apply_chat_template(
            list(messages), chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError, KeyError) as error:
        raise UserError(f"the chat template rejects these messages ({summary(error)})") from error
    # The template has already written any BOS token.
    return tokenizer(text, add_special_tokens=False)["input_ids"]

"""From chat messages to the token ids that the model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from specalign.errors import UserError, summary


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The prompt for the next assistant turn. Without a chat template, the turns' texts are joined."""
    try:
        if not tokenizer.chat_template:
            return tokenizer("\n\n".join(message["content"] for message in messages))["input_ids"]
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except (TemplateError, TypeError, KeyError) as error:
        raise UserError(f"the chat template rejects these messages ({summary(error)})") from error
    # The template has already written any BOS token.
    return tokenizer(text, add_special_tokens=False)["input_ids"]

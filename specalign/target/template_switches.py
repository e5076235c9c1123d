"""Finds out which switches a chat template has, by rendering a few chats with and without each.

A template's text is no guide. gpt-oss's has the word `thinking`, as a key of a message, and no such switch.
"""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from specalign.target.chat import render_chat
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

_THINKING_NAMES = ("enable_thinking", "thinking")  # templates differ in which of the two they read
# These would be taken as arguments by `apply_chat_template`, and one of them would replace the template.
_RESERVED_NAMES = frozenset(
    ["messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters]
) - {"documents"}

_USER = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b", "reasoning_content": "c"}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
}
# Messages, and tools. Some switches act only on a system turn, on earlier reasoning or on tools.
_PROBES: list[tuple[list[Any], list[Any] | None]] = [
    ([_USER], None),
    ([{"role": "system", "content": "s"}, _USER], None),
    ([_USER, _ANSWER, _USER], None),
    ([_USER], [_TOOL]),
]


def checked_switches(
    tokenizer: Any, thinking: bool | None, template_kwargs: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Returns the template variables for a user's settings. `prefix` goes before their names in a message."""
    require_unreserved(template_kwargs, f"{prefix}template_kwargs")
    switches = {} if thinking is None else dict.fromkeys(_THINKING_NAMES, thinking)
    switches |= template_kwargs

    require(
        thinking is None or any(has_switch(tokenizer, name, switches) for name in _THINKING_NAMES),
        f"The target's chat template has no switch for thinking. Leave {prefix}thinking unset, and give a switch that "
        f"it has, such as reasoning_effort, in {prefix}template_kwargs.",
    )
    for name in template_kwargs:
        if not has_switch(tokenizer, name, switches):
            # A template that has the name may read it in a chat unlike the probes.
            message = f"{name}, in {prefix}template_kwargs, does not change what the target's chat template writes."
            require(name in str(tokenizer.chat_template), f"{message} Check its spelling, or leave it out.")
            log.warning("%s", message)
    return switches


def require_unreserved(switches: Mapping[str, Any], description: str) -> None:
    reserved = sorted(_RESERVED_NAMES.intersection(switches))
    require(not reserved, f"{description} sets {', '.join(reserved)}, which is not a switch of a chat template")


def has_switch(tokenizer: Any, name: str, switches: Mapping[str, Any]) -> bool:
    """Returns whether the variable `name` can change a prompt, with the other `switches` set as they are."""
    others = {key: value for key, value in switches.items() if key != name}
    # The given value may be the template's default, so others are tried too.
    variants = [others, *(others | {name: value} for value in (switches[name], True, False, "other"))]
    return any(len({_text_or_none(tokenizer, *probe, variant) for variant in variants}) > 1 for probe in _PROBES)


def _text_or_none(tokenizer: Any, messages: list[Any], tools: list[Any] | None, switches: dict[str, Any]) -> str | None:
    try:
        return render_chat(tokenizer, messages, tools, switches, stop_clock=True)
    except UserError:
        return None

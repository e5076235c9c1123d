"""Notices a prompt that was probably not read as its user meant, and shows the first prompt of a data set."""

import logging
import re
from typing import Any

from specalign.data.readers.embedded import parse_if_embedded
from specalign.data.readers.log_lines import is_log_line
from specalign.target.chat import render_chat
from specalign.utils.errors import UserError

log = logging.getLogger(__name__)

# How the common families start a turn. A log may come from another model than the target.
_TURN_MARKER = re.compile(
    r"<\|(?:im_start|start_header_id|start|user)\|>|<start_of_turn>|<\|turn>|<\uff5cUser\uff5c>|\[INST\]"
)
_OBJECT_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]+"\s*:')  # finds JSON that a logger cut short, too
_PROBE = "a user's text"
_MAX_CHARACTERS_SHOWN = 600  # of each end of the first prompt
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def end_of_prompt(tokenizer: Any) -> str:
    """Returns what the template writes after a user's text, or "" if that is too short to know it by."""
    try:
        ending = render_chat(tokenizer, [{"role": "user", "content": _PROBE}]).rpartition(_PROBE)[2].strip()
    except UserError:
        return ""
    return ending if len(ending) > 3 else ""


def looks_templated(text: str, own_ending: str) -> bool:
    return bool(_TURN_MARKER.search(text)) or bool(own_ending and text.rstrip().endswith(own_ending))


def user_turn_warnings(text: str, own_ending: str, section: str) -> list[str]:
    """Returns what is suspect about a user's turn, with the remedy."""
    if is_log_line(text):
        return ["the prompt looks like a line of a log; save each request's body as a line of JSON"]
    if _OBJECT_START.match(text) or isinstance(parse_if_embedded(text), dict):
        return [f"the prompt looks like JSON; if it is a record, name the field of its text with {section}.column"]
    if looks_templated(text, own_ending):
        return [
            f"the prompt looks as if a chat template was applied already; if so, give {section}.apply_template=false"
        ]
    return []


def show_first_prompt(tokenizer: Any, token_ids: list[int], place: str) -> None:
    """Logs a prompt as the target reads it, special tokens included. A long one loses its middle."""
    text = tokenizer.decode(token_ids)
    if (num_left_out := len(text) - 2 * _MAX_CHARACTERS_SHOWN) > 0:
        text = f"{text[:_MAX_CHARACTERS_SHOWN]}\n[{num_left_out:,} more characters]\n{text[-_MAX_CHARACTERS_SHOWN:]}"

    # A prompt must not be able to send commands to the terminal.
    text = _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    quoted = "".join(f"\n  | {line}" for line in text.split("\n"))
    log.info("The first prompt (%s, %d tokens), as the target reads it:%s", place, len(token_ids), quoted)

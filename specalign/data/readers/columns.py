"""Lists the column names under which data sets keep prompts, and normalises a row's keys to match them."""

import functools
import re
import unicodedata
from typing import Any

Row = dict[str, Any]  # by normalised name

CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
TURNS = "turns"  # MT-Bench's list of user turns
MULTI_TURN = (*CHATS, TURNS)
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "prompts", "questions", "instructions", "queries")
# These hold the prompt only in a row that has none of the columns above.
FALLBACK_PROMPTS = ("input", "text", "user", "message", "content")
RECOGNISED = frozenset([*MULTI_TURN, *PROMPTS, *FALLBACK_PROMPTS])

CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "answer", "completion", "assistant")
SYSTEMS = ("system", "system_prompt")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
# Any other column beside a fallback column might be the real prompt, and so causes a warning.
KNOWN_EXTRAS = frozenset(["id", "category", *CONTEXTS, *ANSWERS, *SYSTEMS])

ROLE_BY_SPEAKER = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response"], "tool"),
    "system": "system",
    "developer": "developer",
}


@functools.lru_cache(4096)
def normalise_name(name: object) -> str:
    """Removes differences in letter case, spacing and invisible characters, and colons or stars around the name."""
    characters = unicodedata.normalize("NFKC", str(name))
    visible = "".join(character for character in characters if unicodedata.category(character) != "Cf")
    bare = visible.strip().strip(":*").strip()
    return re.sub(r"[\s_-]+", "_", bare.casefold())


def normalise_keys(row: dict[Any, Any]) -> Row:
    """Normalises the keys, and drops null values, because Arrow gives every row each key that any row has."""
    return {normalise_name(key): value for key, value in row.items() if value is not None}


def is_message(value: Any) -> bool:
    """Returns whether the value is one chat message, rather than a row that holds a prompt or a chat."""
    if not isinstance(value, dict):
        return False
    keys = normalise_keys(value).keys()
    has_speaker = "role" in keys or "from" in keys
    return has_speaker and keys.isdisjoint([*MULTI_TURN, *PROMPTS])


def role_of(value: Any) -> str | None:
    """Returns a message's role, or None for anything else, such as a record of a person whose role is a job."""
    if not is_message(value):
        return None
    fields = normalise_keys(value)
    return ROLE_BY_SPEAKER.get(normalise_name(str(fields.get("role", fields.get("from")))))

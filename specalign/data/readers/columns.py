"""The names under which people keep prompts."""

import functools
import re
import unicodedata
from typing import Any

CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
TURNS = "turns"
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "prompts", "questions", "instructions", "queries")
# These count only where a row has none of the above.
LESSER_PROMPTS = ("input", "text", "user", "message", "content")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "answer", "completion", "assistant")
SYSTEMS = ("system", "system_prompt")
HARMLESS = frozenset(["id", "category", *CONTEXTS, *ANSWERS, *SYSTEMS])  # beside a lesser column, these raise no doubt
RECOGNISED = frozenset([*CHATS, TURNS, *PROMPTS, *LESSER_PROMPTS])


@functools.lru_cache(4096)
def plain_name(name: object) -> str:
    """Letter case, spacing, stray marks and a colon or star after a heading do not count."""
    letters = "".join(c for c in unicodedata.normalize("NFKC", str(name)) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_-]+", "_", letters.strip().strip(":*").strip().casefold())


def by_plain_names(row: dict[Any, Any]) -> dict[str, Any]:
    """Without empty values: Arrow gives every row each key that any row has."""
    return {plain_name(key): value for key, value in row.items() if value is not None}


def is_message(value: Any) -> bool:
    keys = by_plain_names(value).keys() if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"}) and keys.isdisjoint([*CHATS, TURNS, *PROMPTS])

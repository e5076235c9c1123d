"""From raw rows to the prompts that the target reads."""

import hashlib
import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specalign.data.sources import read_rows
from specalign.errors import UserError, require
from specalign.files import digest
from specalign.target.chat import encode_chat

log = logging.getLogger(__name__)

_ROLES = {"system", "developer", "user", "assistant", "tool"}


@dataclass(frozen=True)
class Conversation:
    row_id: int  # its place in the source, from 0
    category: str
    messages: list[dict[str, Any]]  # ends with a user turn


@dataclass(frozen=True)
class Prompt:
    row_id: int
    category: str
    token_ids: list[int]
    key: str  # the same for prompts that the target reads alike, whatever date its template writes


def read_conversations(
    path: str, max_rows: int | None = None, subset: str | None = None, split: str = "train"
) -> list[Conversation]:
    return list(stream_conversations(path, max_rows, subset, split))


def stream_conversations(path: str, max_rows: int | None, subset: str | None, split: str) -> Iterator[Conversation]:
    num_kept, skipped = 0, defaultdict(list)
    for row_id, row in enumerate(read_rows(path, max_rows, subset, split)):
        try:
            messages = _messages(row)
        except UserError as reason:
            skipped[str(reason)].append(row_id)
        else:
            num_kept += 1
            yield Conversation(row_id, str(row.get("category") or "general"), messages)
    _account(path, num_kept, skipped)


def digest_conversations(conversations: Iterable[Conversation]) -> str:
    total = hashlib.sha256()
    for conversation in conversations:
        total.update(json.dumps(vars(conversation), sort_keys=True, default=str).encode())
    return total.hexdigest()[:16]


def encode_prompts(path: str, conversations: Sequence[Conversation], tokenizer: Any, context: int) -> list[Prompt]:
    prompts, skipped = [], defaultdict(list)
    writes_date = "strftime_now" in str(tokenizer.chat_template)
    for conversation in conversations:
        try:
            token_ids = encode_chat(tokenizer, conversation.messages)
            require(token_ids, "the prompt has no tokens")
            require(len(token_ids) < context, f"the prompt fills the target's context of {context} tokens")
            key = digest(encode_chat(tokenizer, conversation.messages, stop_clock=True) if writes_date else token_ids)
            prompts.append(Prompt(conversation.row_id, conversation.category, token_ids, key))
        except UserError as reason:
            skipped[str(reason)].append(conversation.row_id)
    _account(path, len(prompts), skipped)
    return prompts


def spread_over_categories(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Takes prompts from each category in turn, since benchmark files are usually sorted by category."""
    categories = defaultdict(list)
    for prompt in prompts:
        categories[prompt.category].append(prompt)
    return [prompt for turn in itertools.zip_longest(*categories.values()) for prompt in turn if prompt][:count]


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    """The conversation up to its last user turn; the target writes the answer anew."""
    turns, messages = row.get("turns"), row.get("messages")
    if messages is None and isinstance(turns, list):
        messages = [{"role": "user", "content": turn} for turn in turns[:1]]
    if not isinstance(messages, list):
        raise UserError(f"no `messages` or `turns` list among the columns {sorted(row)}")
    require(all(isinstance(message, dict) for message in messages), "a message is not an object")
    require(all(str(message.get("role")) in _ROLES for message in messages), "a message has an unknown role")
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    require(users, "no user turn")
    # Arrow gives every message each key that any message has.
    kept = [
        {key: value for key, value in message.items() if value is not None} for message in messages[: users[-1] + 1]
    ]
    require(all(isinstance(message.get("content"), str) for message in kept), "a message's content is not text")
    require(kept[-1]["content"].strip(), "the user turn is empty")
    return kept


def _account(path: str, num_kept: int, skipped: dict[str, list[int]]) -> None:
    reasons = "".join(
        f"\n  {len(rows)} x {reason} (row {', '.join(str(row + 1) for row in rows[:5])}{', ...' * (len(rows) > 5)})"
        for reason, rows in skipped.items()
    )
    require(num_kept, f"{path} has no usable prompt.{reasons}")
    if skipped:
        log.warning("Skipped rows of %s:%s", path, reasons)

"""From raw rows to the prompts that the target reads."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specalign.data.encoding import PromptEncoder
from specalign.data.readers.messages import Chat, Message, to_chat
from specalign.data.readers.records import ReadLog
from specalign.data.readers.sources import read_records
from specalign.data.settings import DatasetSpec
from specalign.utils.errors import UserError, require


@dataclass(frozen=True)
class Conversation:
    """A point at which the assistant speaks."""

    row_id: int  # counts these and the skipped rows, from 0
    place: str
    category: str
    messages: list[Message]  # ends with a turn of the user or of a tool
    tools: list[dict[str, Any]] | None = None
    answer: Message | None = None  # only if it is kept


@dataclass(frozen=True)
class Prompt:
    row_id: int
    category: str
    token_ids: list[int]
    key: str  # the same for prompts that the target reads alike, whatever date its template writes
    family: str = ""  # the key of its conversation's first prompt, which decides the split of all its turns
    answer_ids: list[int] | None = None
    place: str = ""


def open_read_log(reading: DatasetSpec) -> ReadLog:
    return ReadLog(reading.name, reading.sources[0].section, reading.max_skipped)


def stream_conversations(reading: DatasetSpec, read_log: ReadLog | None = None) -> Iterator[Conversation]:
    read_log, row_ids = read_log or open_read_log(reading), itertools.count()
    for part, record in read_records(reading):
        read_log.num_rows += 1
        try:
            require(not record.fault, str(record.fault))
            chat = to_chat(record.value, reading.sources[part])
            ends = _prompt_ends(chat, reading.every_turn)
        except UserError as reason:
            read_log.skip(record.place, str(reason))
            next(row_ids)
            continue
        if chat.doubt:
            read_log.note(record.place, chat.doubt)
        category = chat.category or (reading.labels[part] if len(reading.sources) > 1 else "general")
        for end in ends:
            answers = [turn for turn in chat.messages[end : end + 1] if turn["role"] == "assistant"]
            answer = answers[0] if answers and reading.keeps_answers else None
            yield Conversation(next(row_ids), record.place, category, chat.messages[:end], chat.tools, answer)


def _prompt_ends(chat: Chat, every_turn: bool) -> list[int]:
    roles = [message["role"] for message in chat.messages]
    last = max(index for index, role in enumerate(roles) if role in ("user", "tool"))
    answered = [end for end in range(1, last) if roles[end] == "assistant" and roles[end - 1] in ("user", "tool")]
    require(roles[last] == "tool" or chat.messages[last]["content"].strip(), "the user turn is empty")
    return [*answered, last + 1] if every_turn else [last + 1]


def digest_conversations(conversations: Iterable[Conversation]) -> str:
    """Of their content, so that saving a file in another way changes nothing."""
    total = hashlib.sha256()
    for conversation in conversations:
        content = {key: value for key, value in vars(conversation).items() if key != "place" and value is not None}
        total.update(json.dumps(content, sort_keys=True, default=str).encode())
    return total.hexdigest()[:16]


def encode_prompts(conversations: Iterable[Conversation], encoder: PromptEncoder, read_log: ReadLog) -> list[Prompt]:
    """Closes the ledger."""
    prompts, keys = [], set()
    families: dict[str, str] = {}
    for conversation in conversations:
        place = conversation.place
        try:
            encoded = encoder.encode(conversation.messages, conversation.tools, conversation.answer)
        except UserError as reason:
            read_log.skip(place, str(reason))
            continue
        for remark in encoded.remarks + ["the prompt repeats an earlier one"] * (encoded.key in keys):
            read_log.note(place, remark)
        keys.add(encoded.key)
        ids = encoded.prompt_ids, encoded.key, families.setdefault(place, encoded.key), encoded.answer_ids
        prompts.append(Prompt(conversation.row_id, conversation.category, *ids, place))
    read_log.close(len(prompts))
    return prompts


def read_prompts(reading: DatasetSpec, encoder: PromptEncoder) -> list[Prompt]:
    read_log = open_read_log(reading)
    return encode_prompts(stream_conversations(reading, read_log), encoder, read_log)


def spread_over_categories(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Takes prompts from each category in turn, since benchmark files are usually sorted by category."""
    categories = defaultdict(list)
    for prompt in prompts:
        categories[prompt.category].append(prompt)
    return [prompt for turn in itertools.zip_longest(*categories.values()) for prompt in turn if prompt][:count]

"""Turns the rows of a data set into conversations, and those into the tokenised prompts that the target reads."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specalign.data.conversation import Conversation
from specalign.data.readers.chats import Chat, to_chat
from specalign.data.readers.messages import Message
from specalign.data.readers.read_log import ReadLog
from specalign.data.readers.sources import read_records
from specalign.data.settings import DatasetSpec
from specalign.data.tokenization import EncodedChat, PromptEncoder
from specalign.utils.errors import UserError

_PROMPTING_ROLES = ("user", "tool")  # the assistant speaks after these
_DIGEST_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True)
class Prompt:
    """Holds a tokenised conversation."""

    row_id: int
    category: str
    token_ids: list[int]
    key: str  # a digest of the tokens, which ignores any date that the template writes
    first_turn_key: str = ""  # the key of its row's first prompt, which decides the split of all the row's prompts
    answer_ids: list[int] | None = None  # the data set's own answer, if it is kept
    place: str = ""


def read_prompts(dataset_spec: DatasetSpec, encoder: PromptEncoder) -> list[Prompt]:
    """Reads and tokenises a whole data set, and logs the rows that were skipped."""
    read_log = open_read_log(dataset_spec)
    return encode_prompts(stream_conversations(dataset_spec, read_log), encoder, read_log)


def open_read_log(dataset_spec: DatasetSpec) -> ReadLog:
    """Returns an empty log for the problems met in this data set."""
    return ReadLog(dataset_spec.name, dataset_spec.sources[0].section, dataset_spec.max_skipped)


def stream_conversations(dataset_spec: DatasetSpec, read_log: ReadLog | None = None) -> Iterator[Conversation]:
    """Yields the conversations of each usable row, and records the other rows in `read_log`."""
    read_log = read_log or open_read_log(dataset_spec)
    row_ids = itertools.count()
    is_mix = len(dataset_spec.sources) > 1

    for source_index, record in read_records(dataset_spec):
        read_log.num_rows += 1
        try:
            if record.parse_error:
                raise UserError(record.parse_error)
            chat = to_chat(record.value, dataset_spec.sources[source_index], dataset_spec.keeps_answers)
            category = chat.category or (dataset_spec.labels[source_index] if is_mix else "general")
            conversations = _split_chat(chat, Conversation(0, record.place, category, messages=[]), dataset_spec)
        except UserError as reason:
            read_log.skip(record.place, str(reason))
            next(row_ids)  # a skipped row takes an id too
            continue

        for warning in chat.warnings:
            read_log.warn(record.place, warning)
        for conversation in conversations:
            yield replace(conversation, row_id=next(row_ids))


def _split_chat(chat: Chat, empty: Conversation, dataset_spec: DatasetSpec) -> list[Conversation]:
    """Returns `empty` filled with each of the chat's prompts."""
    if chat.raw_prompts:
        answers = [chat.answer] + [None] * (len(chat.raw_prompts) - 1)
        pairs = zip(chat.raw_prompts, answers, strict=True)
        return [replace(empty, raw_prompt=prompt, answer=answer) for prompt, answer in pairs]

    return [
        replace(
            empty,
            messages=chat.messages[:length],
            tools=chat.tools,
            answer=_assistant_turn_at(chat, length) if dataset_spec.keeps_answers else None,
            template_kwargs=chat.template_kwargs,
        )
        for length in _prompt_lengths(chat, dataset_spec.every_turn)
    ]


def _prompt_lengths(chat: Chat, every_turn: bool) -> list[int]:
    """Returns the number of messages in the chat's last prompt, or with `every_turn` in each of its prompts."""
    roles = [message["role"] for message in chat.messages]
    last_index = max(index for index, role in enumerate(roles) if role in _PROMPTING_ROLES)
    if roles[last_index] == "user" and not chat.messages[last_index]["content"].strip():
        raise UserError("the user turn is empty")

    lengths = []
    if every_turn:
        for index in range(1, last_index):
            if roles[index] == "assistant" and roles[index - 1] in _PROMPTING_ROLES:
                lengths.append(index)
    lengths.append(last_index + 1)
    return lengths


def _assistant_turn_at(chat: Chat, index: int) -> Message | None:
    if index == len(chat.messages):
        return chat.answer
    return chat.messages[index] if chat.messages[index]["role"] == "assistant" else None


class ConversationDigest:
    """Digests the content of conversations alone, so the value stays the same if a file is saved in another format."""

    def __init__(self) -> None:
        self._hasher = hashlib.sha256()

    def add(self, conversation: Conversation) -> Conversation:
        content = {key: value for key, value in vars(conversation).items() if key != "place" and value is not None}
        self._hasher.update(json.dumps(content, sort_keys=True, default=str).encode())
        return conversation

    @property
    def value(self) -> str:
        return self._hasher.hexdigest()[:_DIGEST_LENGTH]


def digest_conversations(conversations: Iterable[Conversation]) -> str:
    conversation_digest = ConversationDigest()
    for conversation in conversations:
        conversation_digest.add(conversation)
    return conversation_digest.value


class Encoded(NamedTuple):
    """Holds what tokenising one conversation gave. It is sent between processes, so it leaves out the text."""

    row_id: int
    place: str
    category: str
    chat: EncodedChat | UserError  # the error is the reason for skipping it


def encode_conversation(encoder: PromptEncoder, conversation: Conversation) -> Encoded:
    chat: EncodedChat | UserError
    try:
        chat = encoder.encode(conversation)
    except UserError as reason:
        chat = reason
    return Encoded(conversation.row_id, conversation.place, conversation.category, chat)


def encode_prompts(conversations: Iterable[Conversation], encoder: PromptEncoder, read_log: ReadLog) -> list[Prompt]:
    """Tokenises the conversations in this process. `tokenised_prompts.py` is for a data set of any size."""
    return list(to_prompts((encode_conversation(encoder, conversation) for conversation in conversations), read_log))


def to_prompts(encoded: Iterable[Encoded], read_log: ReadLog) -> Iterator[Prompt]:
    """Yields the prompts that the target can read, records the others in `read_log`, and then closes it."""
    num_kept = 0
    earlier_keys = set()
    previous_place = None
    first_turn_key = ""

    for row_id, place, category, chat in encoded:
        if isinstance(chat, UserError):
            read_log.skip(place, str(chat))
            continue

        for warning in chat.warnings:
            read_log.warn(place, warning)
        if chat.key in earlier_keys:
            read_log.warn(place, "the prompt repeats an earlier one")
        earlier_keys.add(chat.key)

        # The turns of one row come one after another.
        if place != previous_place:
            first_turn_key = chat.key
        previous_place = place

        num_kept += 1
        yield Prompt(
            row_id=row_id,
            category=category,
            token_ids=chat.prompt_ids,
            key=chat.key,
            first_turn_key=first_turn_key,
            answer_ids=chat.answer_ids,
            place=place,
        )

    read_log.close(num_kept)


def spread_over_categories(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Takes `count` prompts, from each category in turn, since benchmark files are usually sorted by category."""
    prompts_by_category = defaultdict(list)
    for prompt in prompts:
        prompts_by_category[prompt.category].append(prompt)

    interleaved = []
    for one_of_each in itertools.zip_longest(*prompts_by_category.values()):
        interleaved += [prompt for prompt in one_of_each if prompt is not None]
    return interleaved[:count]

"""Defines what the readers give to the tokenizer."""

from dataclasses import dataclass
from typing import Any

from specalign.data.readers.apis.completions import RawPrompt
from specalign.data.readers.messages import Message


@dataclass(frozen=True)
class Conversation:
    """Holds a chat up to a point at which the assistant speaks. One row may give several.

    The names of the fields go into `ConversationDigest`, so changing one would outdate every stored corpus. A new field
    must default to None, which the digest leaves out.
    """

    row_id: int  # counts conversations and skipped rows, from 0
    place: str  # of its row, such as "line 12"
    category: str
    messages: list[Message]  # ends with a turn of the user or of a tool; empty beside `raw_prompt`
    tools: list[dict[str, Any]] | None = None
    answer: Message | None = None  # the data set's own, if it is kept
    template_kwargs: dict[str, Any] | None = None  # the row's own switches
    raw_prompt: RawPrompt | None = None  # reaches the model with no chat template

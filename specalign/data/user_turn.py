"""Renders a chat up to the start of a user's turn, so that the target writes the prompt (Magpie, Xu et al., 2024)."""

import os
import re
from collections.abc import Sequence
from functools import cached_property

from specalign.data.readers.messages import Message
from specalign.data.rendering import render_prompt
from specalign.data.tokenization import PromptEncoder
from specalign.target.chat import tokenize_chat
from specalign.utils.errors import require

_MARKER = "USERTURNMARKER"
_SENTENCE_END = re.compile(r".*[.?!。？！](?=\s|$)", re.DOTALL)  # noqa: RUF001


class OpenUserTurn:
    """Knows what the target's chat template writes around a user's text."""

    def __init__(self, encoder: PromptEncoder, target_name: str) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        remedy = "so it cannot write prompts. Give data.path, and leave data.synthetic_rows and data.describe unset."
        require(self._tokenizer.chat_template, f"{target_name} has no chat template, {remedy}")

        self._before, self._after = self._around_user_text([])
        require(self._before and self._after, f"The chat template of {target_name} marks no user turn, {remedy}")

    def prompt_ids(self, description: str | None, examples: Sequence[str]) -> list[int]:
        """Returns the tokens after which the target writes a user's turn.

        An opening exchange steers it. A small model follows that better than it does a system turn.
        """
        subject = f" about {description.rstrip('.')}" if description else ""
        opening = f"I have some requests{subject}."
        if examples:
            opening += " Here are earlier ones:" + "".join(f"\n- {example}" for example in examples)
        reply = f"I can help with requests{subject or ' like those'}. What is your next one?"

        exchange: list[Message] = [{"role": "user", "content": opening}, {"role": "assistant", "content": reply}]
        before = self._around_user_text(exchange)[0] if description or examples else self._before
        # A space belongs to the token that follows it.
        return tokenize_chat(self._tokenizer, before.rstrip(" "))

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The target's stop tokens, and the token that ends a user's turn."""
        added_ids = set(self._tokenizer.get_added_vocab().values())
        after_ids = self._tokenizer(self._after, add_special_tokens=False)["input_ids"]
        return frozenset([*self._encoder.stop_ids, *[token for token in after_ids if token in added_ids][:1]])

    def written_text(self, token_ids: list[int]) -> str:
        """Returns the prompt in what the target wrote. One that was cut off ends with its last whole sentence."""
        is_finished = token_ids[-1] in self.stop_ids
        text = self._tokenizer.decode(token_ids[:-1] if is_finished else token_ids, skip_special_tokens=True)

        # Some templates end a turn with ordinary text, such as [/INST].
        text, end_of_turn, _ = text.partition(self._after.strip() or self._after)
        if not (is_finished or end_of_turn) and (sentences := _SENTENCE_END.match(text)):
            text = sentences[0]
        return text.strip()

    def last_user_text(self, prompt_ids: list[int]) -> str:
        """Returns the last user turn of a tokenised prompt, or all of its text if it has another template."""
        text = self._tokenizer.decode(prompt_ids).removesuffix(self._after)
        return text.rpartition(self._header)[2].strip() if self._header else text

    @cached_property
    def _header(self) -> str:
        """The text that comes before every user turn, the first or a later one."""
        before_later, _ = self._around_user_text(
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        )
        return os.path.commonprefix([self._before[::-1], before_later[::-1]])[::-1]  # noqa: RUF071  (these are no paths)

    def _around_user_text(self, earlier: list[Message]) -> tuple[str, str]:
        messages: list[Message] = [*earlier, {"role": "user", "content": _MARKER}]
        text = render_prompt(self._tokenizer, messages, tools=None, switches=self._encoder.switches).text
        before, _, after = text.rpartition(_MARKER)
        return before, after

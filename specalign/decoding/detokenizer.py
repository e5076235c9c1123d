"""Turns generated tokens into text as they arrive, and detects stop strings."""

from collections.abc import Sequence
from typing import Any

# What the first bytes of a character decode to, until its last byte arrives.
_INCOMPLETE_CHARACTER = "\ufffd"


def to_text(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """Decodes tokens, leaving out the special ones."""
    # Cleaning up spaces would change text that has already been streamed.
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class IncrementalDetokenizer:
    """Builds the text of one request token by token. It never streams part of a character or of a stop string."""

    def __init__(self, tokenizer: Any, stop_strings: Sequence[str]) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._num_streamed_characters = 0
        self._is_closed = False

        # The first `_num_context_tokens` of these are already in `text`, and the rest are pending. The context is kept
        # because a token's text may depend on the token before it.
        self._token_ids: list[int] = []
        self._num_context_tokens = 0

    def add_token(self, token_id: int) -> bool:
        """Adds a generated token, and returns whether the text has reached a stop string."""
        self._token_ids.append(token_id)
        pending_text = self._pending_text()
        whole_characters = pending_text.rstrip(_INCOMPLETE_CHARACTER)

        self._close_at_stop_string(whole_characters)
        if self._is_closed:
            return True

        if pending_text and pending_text == whole_characters:
            self.text += pending_text
            self._token_ids = self._token_ids[self._num_context_tokens :]
            self._num_context_tokens = len(self._token_ids)
        return False

    def close(self) -> None:
        """Ends the text, adding whatever is still pending."""
        if not self._is_closed:
            self.text += self._pending_text()
            self._is_closed = True

    def take_new_text(self) -> str:
        """Returns the text added since the last call, holding back any ending that may yet become a stop string."""
        new_text = self.text[self._num_streamed_characters :]
        if not self._is_closed:
            new_text = self._without_partial_stop_string(new_text)
        self._num_streamed_characters += len(new_text)
        return new_text

    def _pending_text(self) -> str:
        context_text = to_text(self._tokenizer, self._token_ids[: self._num_context_tokens])
        return to_text(self._tokenizer, self._token_ids)[len(context_text) :]

    def _close_at_stop_string(self, new_text: str) -> None:
        """Ends the text just before the first stop string that `new_text` completes, if there is one."""
        text = self.text + new_text
        positions = []
        for stop_string in self._stop_strings:
            search_start = max(0, len(self.text) - len(stop_string))
            position = text.find(stop_string, search_start)
            if position >= 0:
                positions.append(position)

        if positions:
            self.text = text[: min(positions)]
            self._is_closed = True

    def _without_partial_stop_string(self, text: str) -> str:
        for start in range(len(text)):
            if any(stop_string.startswith(text[start:]) for stop_string in self._stop_strings):
                return text[:start]
        return text

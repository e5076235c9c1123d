"""An answer's text as its tokens arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence
from typing import Any


def to_text(tokenizer: Any, token_ids: Sequence[int]) -> str:
    # Cleaning up would change text that has already been handed out.
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class IncrementalDetokenizer:
    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self.text = tokenizer, stops, ""
        # The tokens of the last piece stay, since a token's text may depend on the one before it.
        self._tokens, self._num_old = list[int](), 0
        self._num_taken, self._is_closed = 0, False

    def hear(self, token: int) -> bool:
        """Whether the answer ends here."""
        self._tokens.append(token)
        piece = self._pending()
        # That is what the first bytes of a character decode to.
        whole = piece.rstrip("\ufffd")
        if not self._cut_at_stop(whole) and piece and whole == piece:
            self.text += piece
            self._tokens = self._tokens[self._num_old :]
            self._num_old = len(self._tokens)
        return self._is_closed

    def close(self) -> None:
        if not self._is_closed:
            self.text, self._is_closed = self.text + self._pending(), True

    def take(self) -> str:
        """The new text, but for an end that may yet become a stop string."""
        fresh = self.text[self._num_taken :]
        ends = () if self._is_closed else range(len(fresh))
        length = next((at for at in ends if any(stop.startswith(fresh[at:]) for stop in self._stops)), len(fresh))
        self._num_taken += length
        return fresh[:length]

    def _pending(self) -> str:
        old = to_text(self._tokenizer, self._tokens[: self._num_old])
        return to_text(self._tokenizer, self._tokens)[len(old) :]

    def _cut_at_stop(self, piece: str) -> bool:
        text = self.text + piece
        places = [text.find(stop, max(0, len(self.text) - len(stop))) for stop in self._stops]
        if found := [place for place in places if place >= 0]:
            self.text, self._is_closed = text[: min(found)], True
        return self._is_closed

"""Splits a sample answer into pieces of text, by whether the drafter or the target produced each."""

from dataclasses import dataclass
from typing import Any, Literal

from specalign.decoding.request import RequestOutput

_PROMPT_CHARACTERS = 400  # shown from the end of a prompt
_INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer decodes the first bytes of a character to

# "accepted" is a draft token. "corrected" is the target's token in place of a rejected one. "own" is the prefill's
# token or a bonus token.
TokenKind = Literal["accepted", "corrected", "own"]


@dataclass(frozen=True)
class Piece:
    """The text of one token, or of the several tokens that complete a character."""

    kind: TokenKind
    text: str


@dataclass(frozen=True)
class Sample:
    """A prompt and its answer, as report.html shows them."""

    prompt: str
    pieces: list[Piece]


def make_sample(tokenizer: Any, prompt: list[int], output: RequestOutput) -> Sample:
    """Decodes an answer token by token. A character of several tokens gets the kind of the last of them."""
    kinds = _token_kinds(output)
    pieces = []
    num_characters = 0
    for num_tokens, kind in enumerate(kinds, start=1):
        text = tokenizer.decode(output.token_ids[:num_tokens], clean_up_tokenization_spaces=False)
        if num_tokens == len(kinds) or not text.endswith(_INCOMPLETE_CHARACTER):
            pieces.append(Piece(kind, text[num_characters:]))
            num_characters = len(text)

    prompt_text = tokenizer.decode(prompt)
    if len(prompt_text) > _PROMPT_CHARACTERS:
        prompt_text = "…" + prompt_text[-_PROMPT_CHARACTERS:]
    return Sample(prompt_text, pieces)


def _token_kinds(output: RequestOutput) -> list[TokenKind]:
    kinds: list[TokenKind] = ["own"]
    for round_ in output.rounds:
        kinds += ["accepted"] * round_.accepted
        # A round that accepts a stop token emits nothing after it.
        if round_.emitted > round_.accepted:
            kinds.append("corrected" if round_.accepted < round_.offered else "own")
    return kinds

"""Writes the target's byte-level BPE vocabulary into a drafter's GGUF file."""

import logging
import re
from typing import Any

from specalign.target.source import ModelSource


def add_vocabulary(writer: Any, target: ModelSource, vocab_size: int) -> None:
    """Adds the tokens as llama.cpp's converter spells them, since llama.cpp compares each with the target's."""
    import gguf

    tokenizer = target.tokenizer
    texts = {token_id: text for text, token_id in tokenizer.get_vocab().items()}
    types = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        types[token_id] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        if not _looks_like_control_token(token):
            # The converter writes SentencePiece's word boundary as a space in these.
            texts[token_id] = token.content.replace("▁", " ")

    writer.add_tokenizer_model("gpt2")
    # A drafter is given token ids and never splits text, so any pre-tokenizer will do.
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(token_id, f"[PAD{token_id}]") for token_id in range(vocab_size)])
    writer.add_token_types([types.get(token_id, gguf.TokenType.UNUSED) for token_id in range(vocab_size)])

    # gguf warns about tokenizer templates for pairs of texts, which a drafter never sees.
    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
    gguf.SpecialVocab(target.tokenizer_folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _looks_like_control_token(token: Any) -> bool:
    """Returns whether the converter takes an added token for a control token, as it does any in <| |>."""
    return token.special or re.fullmatch(r"<[|｜].*[|｜]>", token.content) is not None  # noqa: RUF001

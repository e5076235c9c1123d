"""Checks that a draft model's token ids are the target's, and resizes its vocabulary to match."""

from dataclasses import dataclass
from typing import Any

import torch

from specalign.target.embeddings import resize_vocabulary
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights
from specalign.utils.errors import UserError


@dataclass(frozen=True)
class VocabularyAlignment:
    """Says how a draft model's vocabulary differs from the target's, given that their shared ids mean the same."""

    vocab_size: int  # the target's, padding included
    num_known: int  # the draft model's tokenizer has only ids below this
    added: list[int]  # ids that only the target's tokenizer has

    @classmethod
    def between(cls, target: ModelSource, draft: ModelSource, vocab_size: int) -> "VocabularyAlignment":
        """Compares the two tokenizers id by id, and raises `UserError` at the first id on which they disagree.

        Comparing sizes would not do: equal sizes can hide other tokens, and unequal ones can be only padding.
        """
        target_tokens = _tokens_by_id(target)
        draft_tokens = _tokens_by_id(draft)

        for token_id in sorted(target_tokens.keys() & draft_tokens.keys()):
            if target_tokens[token_id] != draft_tokens[token_id]:
                raise UserError(
                    f"The tokenizers differ: id {token_id} is {target_tokens[token_id]!r} in the target {target.name} "
                    f"and {draft_tokens[token_id]!r} in the draft {draft.name}. Choose a draft from the target's "
                    "family, or train eagle or medusa, which need none."
                )

        only_in_target = target_tokens.keys() - draft_tokens.keys()
        added = sorted(token_id for token_id in only_in_target if token_id < vocab_size)
        return cls(vocab_size, num_known=max(draft_tokens) + 1, added=added)

    def load(self, draft: ModelSource, device: torch.device, dtype: torch.dtype, is_strict: bool = False) -> Any:
        """Loads the draft model, with its embedding and LM head resized to the target's vocabulary."""
        model = load_weights(draft, device, dtype, is_strict)
        if model.get_output_embeddings().out_features != self.vocab_size:
            resize_vocabulary(model, self.vocab_size, self.num_known)
        return model


def _tokens_by_id(model: ModelSource) -> dict[int, str]:
    return {token_id: token for token, token_id in model.tokenizer.get_vocab().items()}

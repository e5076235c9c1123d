"""Gives a draft model the target's vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch

from specalign.target.loading import load_weights, resize_vocabulary
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError


@dataclass(frozen=True)
class VocabularyAlignment:
    vocab_size: int  # the target's, padding included
    num_known: int  # the draft's own tokens are the ids below this
    added: list[int]  # ids that only the target's tokenizer has

    @classmethod
    def between(cls, target: ModelSource, draft: ModelSource, vocab_size: int) -> "VocabularyAlignment":
        """Sizes prove nothing either way, so the tokenizers are compared id by id."""
        ours, theirs = (source.tokenizer.get_vocab() for source in (target, draft))
        target_tokens, draft_tokens = ({id_: token for token, id_ in vocab.items()} for vocab in (ours, theirs))
        for id_ in sorted(target_tokens.keys() & draft_tokens.keys()):
            if target_tokens[id_] != draft_tokens[id_]:
                raise UserError(
                    f"The tokenizers differ: id {id_} is {target_tokens[id_]!r} in the target {target.name} and "
                    f"{draft_tokens[id_]!r} in the draft {draft.name}. Choose a draft from the target's family, or "
                    "train eagle or medusa, which need none."
                )
        added = sorted(id_ for id_ in target_tokens.keys() - draft_tokens.keys() if id_ < vocab_size)
        return cls(vocab_size, max(draft_tokens) + 1, added)

    def load(self, draft: ModelSource, device: torch.device, dtype: torch.dtype, is_strict: bool = False) -> Any:
        model = load_weights(draft, device, dtype, is_strict)
        if model.get_output_embeddings().out_features != self.vocab_size:
            resize_vocabulary(model, self.vocab_size, self.num_known)
        return model

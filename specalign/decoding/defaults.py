"""Reads the decoding defaults in a model's generation config, and warns about those that are not applied."""

import logging

from specalign.target.source import ModelSource

log = logging.getLogger(__name__)

# Settings that change the output of transformers' `generate`, and that specalign ignores.
_UNSUPPORTED_SETTINGS = (
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "min_length",
    "min_new_tokens",
    "forced_eos_token_id",
)


def default_repetition_penalty(source: ModelSource) -> float:
    """Returns the repetition penalty of the model's generation config, or 1.0 if it has none.

    transformers applies this penalty even to greedy decoding, so specalign needs it to give the same output.
    """
    return source.generation_config.repetition_penalty or 1.0


def warn_about_defaults(source: ModelSource) -> None:
    """Warns about ignored generation settings, a missing chat template, or an end token that does not stop."""
    ignored = [key for key in _UNSUPPORTED_SETTINGS if getattr(source.generation_config, key, None)]
    if ignored:
        log.warning(
            "The generation config of %s sets %s, which specalign does not apply. Output equals transformers' "
            "with those off.",
            source.name,
            ", ".join(ignored),
        )

    tokenizer = source.tokenizer
    if not tokenizer.chat_template:
        log.warning("%s has no chat template, so prompts are read as plain text.", source.name)
    elif tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in source.stop_ids:
        log.warning(
            "The tokenizer's end token %r does not stop %s. If it should, add id %d to eos_token_id in "
            "generation_config.json.",
            tokenizer.eos_token,
            source.name,
            tokenizer.eos_token_id,
        )

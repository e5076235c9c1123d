"""Reads the decoding defaults in a model's generation config, and warns about those that are not applied."""

import logging

from specalign.target.source import ModelSource

log = logging.getLogger(__name__)

# Settings that change the output of transformers' `generate`, and that specalign ignores. Each is off when it is unset,
# or has the value here. Temperature, top-k and top-p are not listed, since specalign takes those as arguments.
_UNSUPPORTED_SETTINGS = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "stop_strings": None,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "bad_words_ids": None,
    "force_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
    # These cut the sampling distribution, and no argument stands for them.
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def default_repetition_penalty(source: ModelSource) -> float:
    """Returns the repetition penalty of the model's generation config, or 1.0 if it has none.

    transformers applies this penalty even to greedy decoding, so specalign needs it to give the same output.
    """
    return source.generation_config.repetition_penalty or 1.0


def warn_about_defaults(source: ModelSource) -> None:
    """Warns about ignored generation settings, a missing chat template, or an end token that does not stop."""
    config = source.generation_config
    ignored = [key for key, off in _UNSUPPORTED_SETTINGS.items() if getattr(config, key, None) not in (None, [], off)]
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

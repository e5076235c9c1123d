"""Checks the arguments of the public decoder, and converts them to what the decode loop takes."""

import operator
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.detokenizer import IncrementalDetokenizer
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.target.chat import encode_chat
from specalign.target.runner import ModelRunner
from specalign.utils.errors import UserError, require

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A prompt is one user message, token ids, or a list of chat messages."""

# A torch generator takes a seed of 64 bits.
_SEED_MODULUS = 2**64


def make_sampling_params(
    target: ModelRunner, temperature: float, top_k: int | None, top_p: float | None, repetition_penalty: float | None
) -> SamplingParams:
    """Returns checked sampling parameters. The repetition penalty defaults to the target's."""
    if repetition_penalty is None:
        repetition_penalty = default_repetition_penalty(target.source)
    return SamplingParams(temperature, top_k, top_p, repetition_penalty)


def make_request(
    target: ModelRunner,
    prompt: Prompt,
    max_new_tokens: int,
    sampling: SamplingParams,
    *,
    stop_token_ids: Collection[int] | None,
    seed: int | None,
    seed_offset: int = 0,
    detokenizer: IncrementalDetokenizer | None,
) -> Request:
    """Returns a checked request. If there is a detokenizer, it gets every new token, and can stop the request."""
    require_count("max_new_tokens", max_new_tokens)
    if seed is not None:
        require(isinstance(seed, Integral), f"seed must be a whole number, not {seed!r}.")
        seed = (int(seed) + seed_offset) % _SEED_MODULUS
    stop_ids = target.source.stop_ids if stop_token_ids is None else set(stop_token_ids)

    return Request(
        prompt=_encode_prompt(target, prompt),
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        stop_ids=stop_ids,
        seed=seed,
        on_token=detokenizer.add_token if detokenizer else None,
    )


def parse_stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    """Returns the `stop` argument as a list of strings, none of them empty."""
    if stop is None:
        return []

    stop_strings = [stop] if isinstance(stop, str) or not isinstance(stop, Collection) else list(stop)
    require(
        all(isinstance(stop_string, str) and stop_string for stop_string in stop_strings),
        "stop takes strings that are not empty. For tokens, give stop_token_ids.",
    )
    return stop_strings


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Raises a `UserError` unless `value` is an integer of at least `minimum`."""
    is_valid = isinstance(value, int) and value >= minimum
    require(is_valid, f"{name} must be a whole number of {minimum} or more, not {value}.")


def _encode_prompt(target: ModelRunner, prompt: Any) -> list[int]:
    """Returns a prompt's token ids, applying the chat template unless the prompt is token ids already."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    try:
        if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
            prompt = encode_chat(target.source.tokenizer, prompt)
        token_ids = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise UserError("A prompt is a string, a list of chat messages, or a flat list of token ids.") from error

    require(token_ids, "The prompt is empty.")
    vocab_size = len(target.head.embedding_weight)
    require(
        all(0 <= token_id < vocab_size for token_id in token_ids),
        f"The prompt has token ids outside the target's vocabulary of {vocab_size}.",
    )
    require(
        len(token_ids) < target.context_length,
        f"The prompt has {len(token_ids)} tokens, and the target's context is {target.context_length}. Shorten it.",
    )
    return token_ids

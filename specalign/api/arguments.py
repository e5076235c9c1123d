"""Checks the arguments of the public decoder, and converts them to what the decode loop takes."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from specalign.decoding.defaults import default_repetition_penalty
from specalign.decoding.detokenizer import IncrementalDetokenizer
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.target.chat import cut_beyond, render_chat, tokenize_chat
from specalign.target.runner import ModelRunner
from specalign.target.template_switches import checked_switches
from specalign.utils.errors import UserError, require

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A prompt is one user message, token ids, or a list of chat messages."""

# A torch generator takes a seed of 64 bits.
_SEED_MODULUS = 2**64


@dataclass(frozen=True)
class TemplateOptions:
    """Holds what the chat template gets beside the messages."""

    tools: Sequence[Any] | None
    switches: dict[str, Any]


def make_template_options(
    target: ModelRunner, tools: Sequence[Any] | None, thinking: bool | None, template_kwargs: Mapping[str, Any] | None
) -> TemplateOptions:
    require(tools is None or isinstance(tools, list | tuple), "tools takes a list of tool definitions.")
    require(template_kwargs is None or isinstance(template_kwargs, Mapping), "template_kwargs takes a dict.")
    tokenizer = target.source.tokenizer
    require(not tools or tokenizer.chat_template, f"{target.source.name} has no chat template to write the tools.")
    return TemplateOptions(tools or None, checked_switches(tokenizer, thinking, template_kwargs or {}))


def make_sampling_params(
    target: ModelRunner,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
) -> SamplingParams:
    """Returns checked sampling parameters. The repetition penalty defaults to the target's."""
    if repetition_penalty is None:
        repetition_penalty = default_repetition_penalty(target.source)
    return SamplingParams(
        temperature=0.0 if temperature is None else _to_number("temperature", temperature),
        top_k=int(top_k) if isinstance(top_k, Integral) else top_k,
        top_p=None if top_p is None else _to_number("top_p", top_p),
        repetition_penalty=_to_number("repetition_penalty", repetition_penalty),
    )


def make_request(
    target: ModelRunner,
    prompt: Prompt,
    max_new_tokens: int,
    sampling: SamplingParams,
    *,
    template: TemplateOptions,
    stop_token_ids: Collection[int] | None,
    seed: int | None,
    seed_offset: int = 0,
    detokenizer: IncrementalDetokenizer | None,
) -> Request:
    """Returns a checked request. If there is a detokenizer, it gets every new token, and can stop the request."""
    max_new_tokens = to_count("max_new_tokens", max_new_tokens)
    if seed is not None:
        require(isinstance(seed, Integral), f"seed must be a whole number, not {seed!r}.")
        seed = (int(seed) + seed_offset) % _SEED_MODULUS
    stop_ids = target.source.stop_ids if stop_token_ids is None else _to_stop_ids(stop_token_ids)

    return Request(
        prompt=_encode_prompt(target, prompt, template),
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


def to_count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns an integer of any type, such as NumPy's, as an `int`. Raises `UserError` if it is below `minimum`."""
    message = f"{name} must be a whole number of {minimum} or more, not {value!r}."
    try:
        count = operator.index(value)
    except TypeError:
        raise UserError(message) from None
    require(count >= minimum, message)
    return count


def _to_number(name: str, value: Any) -> float:
    require(hasattr(value, "__float__"), f"{name} must be a number, not {value!r}.")
    return float(value)


def _to_stop_ids(value: Any) -> set[int]:
    """Takes one id or several, also as a tensor or an array, whose elements would never equal a token in a set."""
    ids = value.tolist() if hasattr(value, "tolist") else value
    try:
        return {operator.index(token_id) for token_id in ([ids] if isinstance(ids, Integral) else ids)}
    except TypeError:
        raise UserError(f"stop_token_ids takes token ids, not {value!r}. For texts, give stop.") from None


def _encode_prompt(target: ModelRunner, prompt: Any, template: TemplateOptions) -> list[int]:
    """Returns a prompt's token ids, applying the chat template unless the prompt is token ids already."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    try:
        if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
            prompt = _encode_messages(target, prompt, template)
        elif template.tools or template.switches:
            raise UserError("Token ids take no chat template, so tools, thinking and template_kwargs do not apply.")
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


def _encode_messages(target: ModelRunner, messages: Sequence[Any], template: TemplateOptions) -> list[int]:
    tokenizer = target.source.tokenizer
    text = render_chat(tokenizer, messages, template.tools, template.switches)
    require(
        cut_beyond(tokenizer, text, target.context_length) == text,
        f"The prompt has {len(text):,} characters, and the target's context is {target.context_length} tokens. "
        "Shorten it.",
    )
    return tokenize_chat(tokenizer, text)

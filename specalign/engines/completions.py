"""Generates answers on an OpenAI-compatible server.

Prompts are sent as token ids, so the server's chat template is never applied.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from specalign.decoding.sampling import SamplingParams
from specalign.engines.connection import Connection, RequestRefused
from specalign.engines.llama_cpp import is_llama_cpp_reply, to_openai_completion
from specalign.engines.settings import ServerSettings
from specalign.target.chat import through_first_stop
from specalign.target.source import ModelSource
from specalign.utils.concurrency import map_on_threads
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

# What reading a JSON reply raises when the reply has another structure than expected.
MALFORMED_REPLY_ERRORS = (KeyError, IndexError, TypeError, AttributeError)


class CompletionClient:
    """Gets the target's answers from a server, and checks that each is a faithful completion of its prompt."""

    def __init__(
        self, settings: ServerSettings, source: ModelSource, sampling: SamplingParams, key: str | None = None
    ) -> None:
        self._settings = settings
        self._sampling = sampling
        self._tokenizer = source.tokenizer
        self._stop_ids = source.stop_ids
        self._vocab_size = max(source.text_config.vocab_size, len(source.tokenizer))

        self._connection = Connection(
            str(settings.url),
            timeout_seconds=settings.timeout_seconds,
            retries=settings.retries,
            backoff_seconds=settings.backoff_seconds,
            concurrency=settings.concurrency,
            key=key,
        )
        self._quote = self._connection.quote
        self.url = self._connection.url
        self.model = settings.model or self._connection.only_model("generate.server.model")
        log.info("generate: %s answers as %s.", self.url, self._quote(self.model))

        self.gave_text = False  # whether any answer came without token ids, and had to be tokenised here
        self._is_llama_cpp = False

    def answer_all(self, items: Sequence[Any], answer: Callable[[Any], Any]) -> Iterator[Any]:
        """Calls `answer` on every item concurrently, and yields the results as they finish."""
        # The first item runs alone, so that a misconfigured server costs only one request.
        yield from map(answer, items[:1])
        yield from map_on_threads(answer, items[1:], self._settings.concurrency)

    def answer(self, prompt: list[int], max_new_tokens: int, seed: int) -> tuple[list[int], str]:
        """Returns the token ids of the server's answer, and its finish reason: "stop" or "length"."""
        return self.read_answer(self.send(prompt, max_new_tokens, seed), prompt, max_new_tokens)

    def send(self, prompt: list[int], max_new_tokens: int, seed: int, **options: Any) -> Any:
        """Requests an answer, with `options` as further keys of the request, and returns the reply unread."""
        request = completion_request(self.model, prompt, max_new_tokens, self._sampling, self._stop_ids, seed)
        return self._send(request | options)

    def read_answer(self, reply: Any, prompt: list[int], max_new_tokens: int) -> tuple[list[int], str]:
        """Checks a reply of `send`, and returns what `answer` does."""
        try:
            token_ids, server_reason = self._read_reply(reply, prompt)
        except MALFORMED_REPLY_ERRORS as error:
            raise UserError(f"{self.url} did not reply with a completion: {self._quote(reply)}") from error

        # A server may stop without sending a stop token, or go on past one.
        stopped_without_token = server_reason == "stop" and set(token_ids).isdisjoint(self._stop_ids)
        token_ids = through_first_stop(token_ids, self._stop_ids)[:max_new_tokens]
        if token_ids[-1] in self._stop_ids or stopped_without_token:
            return token_ids, "stop"

        # Tokenised again, a text may have fewer tokens than the server wrote.
        num_written = (
            (reply.get("usage") or {}).get("completion_tokens", max_new_tokens) if self.gave_text else len(token_ids)
        )
        if num_written < max_new_tokens:
            raise RequestRefused(
                f"{self.url} cut an answer off after {num_written} of the {max_new_tokens} tokens asked for. Raise the "
                "server's context (vLLM's --max-model-len) or its own limit on new tokens."
            )
        if token_ids[-1] == 0 and not self._is_llama_cpp:
            self._require_finite_logits(prompt + token_ids[:-1])
        return token_ids, "length"

    def _require_finite_logits(self, token_ids: list[int]) -> None:
        """Asks for one log-probability. A server turns NaN logits into token 0 for ever, and reports no error."""
        message = f"{self.url} wrote token 0 from logits that are NaN or infinite. Check the model's weights and dtype."
        try:
            reply = self.send(token_ids, max_new_tokens=1, seed=0, logprobs=0)
        except RequestRefused as error:  # JSON has no NaN
            raise RequestRefused(f"{message} Asked for their log-probability: {error}") from None

        with suppress(*MALFORMED_REPLY_ERRORS):  # the server gives no log-probabilities
            logprob = reply["choices"][0]["logprobs"]["token_logprobs"][0]
            if logprob is None or not math.isfinite(logprob):
                raise RequestRefused(message)

    def _send(self, request: dict[str, Any]) -> Any:
        """Sends a completion request, and returns the reply in OpenAI's form."""
        if not self._is_llama_cpp:
            reply = self._connection.json("v1/completions", request)
            self._is_llama_cpp = is_llama_cpp_reply(reply)
            if not self._is_llama_cpp:
                return reply

        # llama.cpp gives token ids only on its native route.
        return to_openai_completion(self._connection.json("completion", request))

    def _read_reply(self, reply: Any, prompt: list[int]) -> tuple[list[int], str]:
        """Checks a reply against its prompt, and returns its token ids and the server's finish reason."""
        choice = reply["choices"][0]
        usage = reply.get("usage") or {}
        token_ids = choice.get("token_ids")
        finish_reason = choice["finish_reason"]

        echoed_prompt = choice.get("prompt_token_ids") or prompt
        require(
            echoed_prompt == prompt and usage.get("prompt_tokens", len(prompt)) == len(prompt),
            f"{self.url} changed the prompt's tokens, perhaps by adding BOS or by cutting it to its context.",
        )
        require(finish_reason in ("stop", "length"), f"{self.url} gave up on an answer: {self._quote(finish_reason)}")

        if token_ids is None:
            token_ids = self._tokenise_answer(choice["text"], finish_reason)
        else:
            require(
                usage.get("completion_tokens", len(token_ids)) == len(token_ids),
                f"{self.url} counted {self._quote(usage)}, and gave the ids of {len(token_ids)} token(s).",
            )
        require(
            token_ids and all(type(token) is int and 0 <= token < self._vocab_size for token in token_ids),
            f"{self.url} gave no tokens, or ids outside the target's vocabulary. Does it serve the target?",
        )
        return token_ids, finish_reason

    def _tokenise_answer(self, text: str, finish_reason: str) -> list[int]:
        """Tokenises an answer that came as text alone, and restores the stop token that the text leaves out."""
        require(
            self._settings.allow_text,
            f"{self.url} gives text but no token ids, and tokenising text again does not always give the ids that the "
            "model wrote. Upgrade the server, or accept that with generate.server.allow_text=true.",
        )
        self.gave_text = True

        token_ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        if finish_reason != "stop" or not self._stop_ids:
            return token_ids

        eos_id = self._tokenizer.eos_token_id
        stop_id = eos_id if eos_id in self._stop_ids else min(self._stop_ids)
        return [*token_ids, stop_id]


def completion_request(
    model: str, prompt: list[int], max_new_tokens: int, sampling: SamplingParams, stop_ids: Collection[int], seed: int
) -> dict[str, Any]:
    """Builds the body of a completion request that vLLM, SGLang and llama.cpp all accept.

    Every sampling parameter is set, because the servers' defaults differ. Each server ignores the others' keys.
    """
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_new_tokens,
        "seed": seed % 2**31,  # fits a signed 32-bit integer
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p or 1.0,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        # vLLM and SGLang
        "repetition_penalty": sampling.repetition_penalty,
        "stop_token_ids": sorted(stop_ids),
        "return_token_ids": True,
        # llama.cpp
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": len(prompt) + max_new_tokens,
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "return_tokens": True,
    }

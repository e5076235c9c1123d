"""Answers from an OpenAI-compatible server. Prompts travel as token ids, so its chat template plays no part."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from specalign.decoding.sampling import SamplingParams
from specalign.engines.connection import Connection
from specalign.engines.settings import ServerSettings
from specalign.target.chat import through_first_stop
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)


class CompletionClient:
    def __init__(self, settings: ServerSettings, source: ModelSource, sampling: SamplingParams) -> None:
        self._settings, self._sampling = settings, sampling
        self._tokenizer, self._stop_ids = source.tokenizer, source.stop_ids
        self._vocab_size = max(source.text_config.vocab_size, len(source.tokenizer))
        patience = settings.timeout_seconds, settings.retries, settings.backoff_seconds
        self._connection = Connection(str(settings.url), *patience, settings.concurrency)
        self.url, self._quote = self._connection.url, self._connection.quote
        self.model = settings.model or self._connection.only_model("generate.server.model")
        log.info("generate: %s answers as %s.", self.url, self._quote(self.model))
        self.gave_text = self._is_llama_cpp = False

    def answer_all(self, jobs: Sequence[Any], answer: Callable[[Any], Any]) -> Iterator[Any]:
        """`answer` of each job, as they finish. The first goes alone, so that a wrong server costs one request."""
        yield from map(answer, jobs[:1])
        # Unlike an executor's, these threads do not keep a stopping process waiting for the server.
        with ThreadPool(self._settings.concurrency) as threads:
            yield from threads.imap_unordered(answer, jobs[1:])

    def answer(self, prompt: list[int], max_new_tokens: int, seed: int) -> tuple[list[int], str]:
        """The token ids, and the finish reason."""
        reply = self._complete(
            completion_request(self.model, prompt, max_new_tokens, self._sampling, self._stop_ids, seed)
        )
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            ids, reason = choice.get("token_ids"), choice["finish_reason"]
            read = choice.get("prompt_token_ids") or prompt
            require(
                read == prompt and usage.get("prompt_tokens", len(prompt)) == len(prompt),
                f"{self.url} changed the prompt's tokens, perhaps by adding BOS or by cutting it to its context.",
            )
            require(reason in ("stop", "length"), f"{self.url} gave up on an answer: {self._quote(reason)}")
            if ids is None:
                ids = self._from_text(choice["text"], reason)
            else:
                require(
                    usage.get("completion_tokens", len(ids)) == len(ids),
                    f"{self.url} counted {self._quote(usage)}, and gave the ids of {len(ids)} token(s).",
                )
            require(
                ids and all(type(token) is int and 0 <= token < self._vocab_size for token in ids),
                f"{self.url} gave no tokens, or ids outside the target's vocabulary. Does it serve the target?",
            )
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(f"{self.url} did not reply with a completion: {self._quote(reply)}") from error
        has_stop = not set(ids).isdisjoint(self._stop_ids)
        ids = through_first_stop(ids, self._stop_ids)[:max_new_tokens]
        return ids, "stop" if ids[-1] in self._stop_ids or (reason == "stop" and not has_stop) else "length"

    def _complete(self, body: dict[str, Any]) -> Any:
        if not self._is_llama_cpp:
            reply = self._connection.json("v1/completions", body)
            # llama.cpp, known by its timings, gives ids only on a route of its own.
            self._is_llama_cpp = isinstance(reply, dict) and "timings" in reply
            if not self._is_llama_cpp:
                return reply
        return _as_completion(self._connection.json("completion", body))

    def _from_text(self, text: str, reason: str) -> list[int]:
        require(
            self._settings.allow_text,
            f"{self.url} gives text but no token ids, and tokenising text again does not always give the ids that the "
            "model wrote. Upgrade the server, or accept that with generate.server.allow_text=true.",
        )
        self.gave_text, end = True, self._tokenizer.eos_token_id
        ends = [end] if end in self._stop_ids else sorted(self._stop_ids)[:1]
        return self._tokenizer(text, add_special_tokens=False)["input_ids"] + (ends if reason == "stop" else [])


def completion_request(
    model: str, prompt: list[int], max_new_tokens: int, sampling: SamplingParams, stop_ids: Collection[int], seed: int
) -> dict[str, Any]:
    # Every sampler is set, because servers have defaults of their own. Each ignores the other's spelling.
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_new_tokens,
        "seed": seed % 2**31,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p or 1.0,
        "min_p": 0.0,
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


def _as_completion(reply: Any) -> Any:
    """From llama.cpp's own form. Any other reply is left for the caller to refuse."""
    if not isinstance(reply, dict) or "tokens" not in reply:
        return reply
    reason = {"eos": "stop", "limit": "length"}.get(str(reply.get("stop_type")))
    usage = {"prompt_tokens": reply.get("tokens_evaluated"), "completion_tokens": reply.get("tokens_predicted")}
    return {"choices": [{"token_ids": reply["tokens"], "finish_reason": reason}], "usage": usage}

"""The public decoder."""

import logging
import operator
import os
import threading
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from specalign.api.results import GenerationResult, TextStream
from specalign.decoding.defaults import default_repetition_penalty, warn_about_defaults
from specalign.decoding.detokenizer import IncrementalDetokenizer, to_text
from specalign.decoding.loop import Decoder
from specalign.decoding.rejection_sampler import BLOCK, RULES, TYPICAL
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Request, RequestOutput, Row
from specalign.drafters.drafter_set import LOOKUP, DrafterSet, NameOrPath, SSDSettings
from specalign.drafters.ssd.proposer import SSDProposer
from specalign.evaluation.metrics import Acceptance
from specalign.target.chat import encode_chat
from specalign.target.loading import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require, require_choice

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class SpeculativeDecoder:
    """Generates what the target alone would, in fewer of its passes. Make one with `from_pretrained`."""

    def __init__(self, decoder: Decoder, names: Sequence[str]) -> None:
        self._decoder, self._source, self._names = decoder, decoder.target.source, names
        self._remote = next((each for each in decoder.policy.proposers if isinstance(each, SSDProposer)), None)
        # The caches and the drafters hold the state of one call.
        self._lock = threading.Lock()
        self._holder: int | None = None

    @classmethod
    def from_pretrained(
        cls,
        target: NameOrPath,
        drafter: NameOrPath | Sequence[NameOrPath] | None = None,
        draft_shape: int | str | None = None,
        *,
        verification: str = BLOCK,
        ssd: bool = False,
        ssd_device: str | None = None,
        ssd_fan_out: int = 24,
        ssd_damping: float = 1.0,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        linear_kernel: str = "auto",
        layer_kernel: str = "auto",
        trust_remote_code: bool = False,
    ) -> "SpeculativeDecoder":
        """Loads a target and its drafters.

        target: a Hub id, a model folder or a PEFT adapter folder.
        drafter: a checkpoint, an export, a published drafter or a small model, as a folder or a Hub id; "lookup";
            "layers:N" for the target's own first layers; a list of those; or None for plain decoding.
        draft_shape: None lets the scheduler choose in each round. Otherwise a chain length, "tree:NODESxDEPTH" or
            "chain:LENGTH@CONFIDENCE".
        verification: "block" or "token", which are exact, or "typical", which is LOSSY above temperature 0.
        ssd: a draft model runs in its own process, and prepares the next draft while the target verifies.
        """
        require_choice("verification", verification, RULES)
        require(ssd or not ssd_device, "ssd_device needs ssd=True.")
        source = ModelSource.find(os.fspath(target), revision, trust_remote_code)
        kernels = str(dtype).removeprefix("torch."), linear_kernel, layer_kernel
        placement, elsewhere = (Placement.choose(source, str(each or device), *kernels) for each in (None, ssd_device))
        drafter_set = DrafterSet(
            drafter, draft_shape, source, SSDSettings(elsewhere, ssd_fan_out, ssd_damping) if ssd else None
        )
        warn_about_defaults(source)
        if verification == TYPICAL:
            log.warning("Typical acceptance is LOSSY: sampled answers will not have the target's distribution.")
        if linear_kernel == "auto" and placement.linear.reason:
            log.warning("Linear layers: %s", placement.linear)
        model = ModelRunner.load(source, placement)
        if layer_kernel == "auto" and model.layer_path.reason:
            log.warning("Decoder layers: %s", model.layer_path)
        return cls(Decoder(model, drafter_set.load(model), drafter_set.shape, rule=verification), drafter_set.names)

    @property
    def draft_shape(self) -> str:
        """Such as "auto" or "chain:3"; "none" for plain decoding."""
        return str(self._decoder.shape)

    @property
    def kernel_path(self) -> dict[str, str]:
        """The kernels in use for `linear`, `layers` and `verify`, each with the reason if it is not the fastest."""
        return dict(self._decoder.kernel_path)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
    ) -> GenerationResult:
        """Answers one user turn, a list of chat messages, or token ids, which are used as they are.

        The stop tokens and the repetition penalty default to the model's own. An answer also ends at the context.
        """
        options = max_new_tokens, temperature, top_k, top_p, seed
        return self.generate_batch(
            [prompt], *options, stop=stop, stop_token_ids=stop_token_ids, repetition_penalty=repetition_penalty
        )[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
        batch_size: int = 8,
        verification_budget: int | None = None,
    ) -> list[GenerationResult]:
        """`generate` for each prompt, up to `batch_size` at a time. Prompt i has the seed `seed + i`.

        The scheduler puts at most `verification_budget` tokens into a pass of the target, one for each row included.
        """
        require(
            isinstance(prompts, Sequence) and not isinstance(prompts, str), "generate_batch takes a list of prompts."
        )
        batch_size = self._usable_batch_size(batch_size, len(prompts), verification_budget)
        sampling, stops = self._sampling(temperature, top_k, top_p, repetition_penalty), _stop_strings(stop)
        detokenizers = [IncrementalDetokenizer(self._source.tokenizer, stops) if stops else None for _ in prompts]
        jobs = [
            self._job(prompt, max_new_tokens, sampling, stop_token_ids, seed, index, detokenizer)
            for index, (prompt, detokenizer) in enumerate(zip(prompts, detokenizers, strict=True))
        ]
        results = {
            row.index: self._result(sampling, detokenizers[row.index], row.decoded())
            for row in self._run(jobs, batch_size, verification_budget)
            if row.finish_reason
        }
        return [results[index] for index in range(len(jobs))]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
    ) -> TextStream:
        """The text of `generate`, as it is made. The decoder is busy from the first piece until the stream ends."""
        sampling = self._sampling(temperature, top_k, top_p, repetition_penalty)
        detokenizer = IncrementalDetokenizer(self._source.tokenizer, _stop_strings(stop))
        job = self._job(prompt, max_new_tokens, sampling, stop_token_ids, seed, 0, detokenizer)
        return TextStream(self._run([job]), detokenizer, partial(self._result, sampling, detokenizer))

    def close(self) -> None:
        """Ends SSD's draft process, as dropping the decoder does."""
        with self._turn():
            if self._remote:
                self._remote.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        require(self._holder != threading.get_ident(), "A stream is open on this decoder. Finish it, or cancel it.")
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None

    def _run(
        self, jobs: Sequence[Request], batch_size: int = 1, budget: int | None = None
    ) -> Generator[Row, None, None]:
        with self._turn():
            yield from self._decoder.run(jobs, batch_size, budget)

    def _usable_batch_size(self, batch_size: int, num_prompts: int, budget: int | None) -> int:
        _require_count("batch_size", batch_size)
        batch_size = min(batch_size, num_prompts)
        if budget is not None:
            require(self._decoder.shape.is_adaptive, "verification_budget needs a drafter, and draft_shape unset.")
            _require_count("verification_budget", budget, max(1, batch_size))
        if batch_size > 1 and (
            unsupported_reason := "SSD is on" if self._remote else self._decoder.target.tree_unsupported_reason
        ):
            log.warning("%s answers one prompt at a time, because %s.", self._source.name, unsupported_reason)
            return 1
        return batch_size

    def _sampling(
        self, temperature: float, top_k: int | None, top_p: float | None, penalty: float | None
    ) -> SamplingParams:
        return SamplingParams(
            temperature, top_k, top_p, default_repetition_penalty(self._source) if penalty is None else penalty
        )

    def _job(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_token_ids: Collection[int] | None,
        seed: int | None,
        index: int,
        detokenizer: IncrementalDetokenizer | None,
    ) -> Request:
        _require_count("max_new_tokens", max_new_tokens)
        require(seed is None or isinstance(seed, Integral), f"seed must be a whole number, not {seed!r}.")
        stop_ids = self._source.stop_ids if stop_token_ids is None else set(stop_token_ids)
        seed, watch = None if seed is None else (int(seed) + index) % 2**64, detokenizer.hear if detokenizer else None
        return Request(self._encode(prompt), max_new_tokens, sampling, stop_ids, seed, watch)

    def _result(
        self, sampling: SamplingParams, detokenizer: IncrementalDetokenizer | None, decoded: RequestOutput
    ) -> GenerationResult:
        acceptance = Acceptance.of(decoded.rounds)
        if detokenizer:
            detokenizer.close()
        return GenerationResult(
            token_ids=decoded.token_ids,
            text=detokenizer.text if detokenizer else to_text(self._source.tokenizer, decoded.token_ids),
            finish_reason=decoded.finish_reason,
            accepted_length=acceptance.accepted_length,
            acceptance_rate=acceptance.acceptance_rate,
            tokens_per_second=(len(decoded.token_ids) - 1) / decoded.decode_seconds if decoded.rounds else None,
            is_lossy=self._decoder.rejection_sampler.rule == TYPICAL and not sampling.is_greedy,
            rounds_by_drafter={
                n: count for n, count in zip(self._names, decoded.rounds_by_drafter, strict=False) if n != LOOKUP
            },
            ssd=replace(self._remote.report) if self._remote else None,
        )

    def _encode(self, prompt: Any) -> list[int]:
        target = self._decoder.target
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
                prompt = encode_chat(self._source.tokenizer, prompt)
            token_ids = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise UserError("A prompt is a string, a list of chat messages, or a flat list of token ids.") from error
        require(token_ids, "The prompt is empty.")
        require(
            all(0 <= token < len(target.head.embedding_weight) for token in token_ids),
            f"The prompt has token ids outside the target's vocabulary of {len(target.head.embedding_weight)}.",
        )
        require(
            len(token_ids) < target.context_length,
            f"The prompt has {len(token_ids)} tokens, and the target's context is {target.context_length}. Shorten it.",
        )
        return token_ids


def _require_count(name: str, value: object, least: int = 1) -> None:
    require(
        isinstance(value, int) and value >= least, f"{name} must be a whole number of {least} or more, not {value}."
    )


def _stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = list(stop) if isinstance(stop, Collection) and not isinstance(stop, str) else [stop] * (stop is not None)
    strings = [each for each in stops if isinstance(each, str) and each]
    require(len(strings) == len(stops), "stop takes strings that are not empty. For tokens, give stop_token_ids.")
    return strings

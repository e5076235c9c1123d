"""Provides `SpeculativeDecoder`, the public interface to the decode loop."""

import logging
import os
import threading
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from specalign.api.arguments import (
    Prompt,
    make_request,
    make_sampling_params,
    make_template_options,
    parse_stop_strings,
    to_count,
)
from specalign.api.loading import find_target
from specalign.api.results import GenerationResult
from specalign.api.stream import TextStream
from specalign.decoding.defaults import warn_about_defaults
from specalign.decoding.detokenizer import IncrementalDetokenizer, to_text
from specalign.decoding.loop import Decoder
from specalign.decoding.rejection_sampler import BLOCK, RULES, TYPICAL
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.sequence import Sequence as RunningSequence
from specalign.drafters.drafter_set import LOOKUP, DrafterSet, NameOrPath, SSDSettings
from specalign.drafters.ssd.proposer import SSDProposer
from specalign.evaluation.metrics import Acceptance
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.utils.errors import require, require_choice

log = logging.getLogger(__name__)


class SpeculativeDecoder:
    """Generates what the target alone would, in fewer forward passes. Make one with `from_pretrained`.

    It serves one call at a time, because the KV caches and the drafters hold that call's state. Other threads wait.
    """

    def __init__(self, decoder: Decoder, names: Sequence[str]) -> None:
        self._decoder = decoder
        self._target = decoder.target
        self._drafter_names = names
        ssd_proposers = [proposer for proposer in decoder.policy.proposers if isinstance(proposer, SSDProposer)]
        self._remote = ssd_proposers[0] if ssd_proposers else None
        self._lock = threading.Lock()
        self._thread_holding_lock: int | None = None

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
        compress_drafters: bool = True,
        trust_remote_code: bool = False,
    ) -> "SpeculativeDecoder":
        """Loads a target and its drafters.

        target: a Hub id, a model folder or a PEFT adapter folder. An export stands for its target and itself.
        drafter: a checkpoint, an export, a published drafter or a small model, as a folder or a Hub id; "lookup" for
            prompt lookup; "layers:N" for the target's first N layers; a list of those; or None for plain decoding.
        draft_shape: a chain length, "tree:NODESxDEPTH" or "chain:LENGTH@CONFIDENCE". With None, the adaptive draft
            policy chooses in each round.
        verification: "block" or "token", which are exact, or "typical", which is LOSSY above temperature 0.
        ssd: turns on speculative speculative decoding, in which a draft model runs in a separate process, and prepares
            the next draft while the target verifies the current one.
        compress_drafters: on a CPU, drafts with int8 weights and a shortlist for the LM head. The output stays exact.
        """
        require_choice("verification", verification, RULES)
        require(ssd or not ssd_device, "ssd_device needs ssd=True.")

        # The drafters are checked before any weights are loaded, so that a mistake shows at once.
        source, drafter = find_target(os.fspath(target), drafter, revision, trust_remote_code)

        def place_on(device: str) -> Placement:
            dtype_name = str(dtype).removeprefix("torch.")
            chosen = Placement.choose(source, str(device), dtype_name, linear_kernel, layer_kernel)
            return replace(chosen, compresses_drafters=compress_drafters)

        placement = place_on(device)
        ssd_settings = None
        if ssd:
            ssd_settings = SSDSettings(place_on(ssd_device or device), ssd_fan_out, ssd_damping)
        drafter_set = DrafterSet(drafter, draft_shape, source, ssd_settings)

        warn_about_defaults(source)
        if verification == TYPICAL:
            log.warning("Typical acceptance is LOSSY: sampled answers will not have the target's distribution.")
        if linear_kernel == "auto" and placement.linear.reason:
            log.warning("Linear layers: %s", placement.linear)

        runner = ModelRunner.load(source, placement)
        if layer_kernel == "auto" and runner.layer_path.reason:
            log.warning("Decoder layers: %s", runner.layer_path)

        if runner.attention_path.name == "own":
            log.warning("Attention: %s", runner.attention_path)

        decoder = Decoder(runner, drafter_set.load(runner), drafter_set.shape, rule=verification)
        return cls(decoder, drafter_set.names)

    @property
    def draft_shape(self) -> str:
        """Names the draft shape in use, such as "auto" or "chain:3". It is "none" for plain decoding."""
        return str(self._decoder.shape)

    @property
    def kernel_path(self) -> dict[str, str]:
        """Names the `linear`, `layers`, `attention` and `verify` kernels, and the state of `graphs` and `drafters`."""
        return dict(self._decoder.kernel_path)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
        tools: Sequence[Any] | None = None,
        thinking: bool | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> GenerationResult:
        """Generates the answer to one user message or a list of chat messages, or continues a list of token ids.

        The stop tokens and the repetition penalty default to those in the target's generation config. The output also
        ends when the target's context is full. `tools`, `thinking` and `template_kwargs` go to the chat template.
        """
        (result,) = self.generate_batch(
            [prompt],
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            stop_token_ids=stop_token_ids,
            repetition_penalty=repetition_penalty,
            tools=tools,
            thinking=thinking,
            template_kwargs=template_kwargs,
        )
        return result

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
        tools: Sequence[Any] | None = None,
        thinking: bool | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        batch_size: int = 8,
        verification_budget: int | None = None,
    ) -> list[GenerationResult]:
        """Does what `generate` does for each prompt, with continuous batching of up to `batch_size` prompts.

        Prompt i has the seed `seed + i`. The adaptive draft policy puts at most `verification_budget` tokens into a
        round's forward pass, which includes one token for each running sequence.
        """
        is_list = isinstance(prompts, Sequence) and not isinstance(prompts, str)
        require(is_list, "generate_batch takes a list of prompts.")
        batch_size = self._usable_batch_size(batch_size, len(prompts), verification_budget)
        sampling = make_sampling_params(self._target, temperature, top_k, top_p, repetition_penalty)
        template = make_template_options(self._target, tools, thinking, template_kwargs)
        stop_strings = parse_stop_strings(stop)

        requests = []
        detokenizers = []
        for index, prompt in enumerate(prompts):
            # Without stop strings, the text is not needed until the request has finished.
            detokenizer = IncrementalDetokenizer(self._target.source.tokenizer, stop_strings) if stop_strings else None
            request = make_request(
                self._target,
                prompt,
                max_new_tokens,
                sampling,
                template=template,
                stop_token_ids=stop_token_ids,
                seed=seed,
                seed_offset=index,
                detokenizer=detokenizer,
            )
            requests.append(request)
            detokenizers.append(detokenizer)

        results = {}
        # Closing the loop frees the decoder at once if making a result fails.
        with closing(self._run(requests, batch_size, verification_budget)) as decode_loop:
            for sequence in decode_loop:
                if sequence.finish_reason:
                    index = sequence.request_index
                    results[index] = self._make_result(sampling, detokenizers[index], sequence.to_output())
        return [results[index] for index in range(len(requests))]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        stop_token_ids: Collection[int] | None = None,
        repetition_penalty: float | None = None,
        tools: Sequence[Any] | None = None,
        thinking: bool | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> TextStream:
        """Streams the text that `generate` would return. The decoder is busy from the first piece to the last."""
        sampling = make_sampling_params(self._target, temperature, top_k, top_p, repetition_penalty)
        template = make_template_options(self._target, tools, thinking, template_kwargs)
        detokenizer = IncrementalDetokenizer(self._target.source.tokenizer, parse_stop_strings(stop))
        request = make_request(
            self._target,
            prompt,
            max_new_tokens,
            sampling,
            template=template,
            stop_token_ids=stop_token_ids,
            seed=seed,
            detokenizer=detokenizer,
        )
        return TextStream(self._run([request]), detokenizer, partial(self._make_result, sampling, detokenizer))

    def close(self) -> None:
        """Ends SSD's draft process, if there is one. Garbage collection of the decoder does the same."""
        with self._exclusive_use():
            if self._remote:
                self._remote.close()

    @contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        """Holds the decoder's lock. If this thread's open stream holds it, raises an error instead of deadlocking."""
        this_thread = threading.get_ident()
        require(self._thread_holding_lock != this_thread, "A stream is open on this decoder. Finish it, or cancel it.")
        with self._lock:
            self._thread_holding_lock = this_thread
            try:
                yield
            finally:
                self._thread_holding_lock = None

    def _run(
        self, requests: list[Request], batch_size: int = 1, verification_budget: int | None = None
    ) -> Generator[RunningSequence, None, None]:
        """Runs the decode loop, and holds the lock from its first step until it ends or is closed."""
        with self._exclusive_use():
            yield from self._decoder.run(requests, batch_size, verification_budget)

    def _usable_batch_size(self, batch_size: int, num_prompts: int, verification_budget: int | None) -> int:
        """Checks the batching arguments, and returns the batch size to use, which is 1 if batching is unsupported."""
        batch_size = min(to_count("batch_size", batch_size), num_prompts)
        if verification_budget is not None:
            require(self._decoder.shape.is_adaptive, "verification_budget needs a drafter, and draft_shape unset.")
            to_count("verification_budget", verification_budget, minimum=max(1, batch_size))

        if batch_size > 1 and (reason := self._decoder.batch_unsupported_reason):
            log.warning("%s answers one prompt at a time, because %s.", self._target.source.name, reason)
            return 1
        return batch_size

    def _make_result(
        self, sampling: SamplingParams, detokenizer: IncrementalDetokenizer | None, output: RequestOutput
    ) -> GenerationResult:
        if detokenizer:
            detokenizer.close()
            text = detokenizer.text
        else:
            text = to_text(self._target.source.tokenizer, output.token_ids)

        tokens_per_second = None
        if output.rounds:
            # The first token comes from the prefill.
            tokens_per_second = (len(output.token_ids) - 1) / output.decode_seconds

        acceptance = Acceptance.of(output.rounds)
        names = self._drafter_names[: len(self._decoder.policy.drafters)]
        round_counts = {
            name: output.rounds_by_drafter.get(index, 0) for index, name in enumerate(names) if name != LOOKUP
        }
        return GenerationResult(
            token_ids=output.token_ids,
            text=text,
            finish_reason=output.finish_reason,
            accepted_length=acceptance.accepted_length,
            acceptance_rate=acceptance.acceptance_rate,
            tokens_per_second=tokens_per_second,
            is_lossy=self._decoder.rejection_sampler.rule == TYPICAL and not sampling.is_greedy,
            rounds_by_drafter=round_counts,
            ssd=replace(self._remote.report) if self._remote else None,  # a copy, since the proposer updates its report
        )

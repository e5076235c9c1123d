"""Answers prompts with the vLLM of `target.engine=vllm`, and caches the hidden states that come with the answers."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from numpy.typing import NDArray
from tqdm import tqdm

from specalign.data.journal import JournalEntry
from specalign.data.prompt_table import PromptTable
from specalign.data.prompts import Prompt
from specalign.engines.completions import CompletionClient
from specalign.engines.connection import RequestRefused
from specalign.engines.settings import ServerSettings
from specalign.engines.vllm.hidden_states import (
    NUM_CHECKED_TEXTS,
    HiddenStateClient,
    WrongLayers,
    check_hidden_states,
    discard_states,
    with_final_norm,
)
from specalign.engines.vllm.service import Endpoint, Purpose
from specalign.generation.caching import HiddenStateCaching
from specalign.generation.request_settings import max_answer_length, request_seed
from specalign.target.hidden_states import HiddenStates
from specalign.utils.errors import UserError
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def answer_with_vllm(
    run: Run, prompts: PromptTable, is_answered: NDArray, caching: HiddenStateCaching
) -> Iterator[list[JournalEntry]]:
    """Yields each answer of this rank's share of the prompts as soon as it arrives. Every rank must call it.

    Each server gets a share, and one rank sends its requests. `is_answered` marks the prompts that need none.
    """
    pending = prompts[~is_answered]
    longest = int(pending.prompt_lengths().max()) + run.config.generate.max_new_tokens
    endpoint = run.vllm.provide(Purpose.ANSWER, caching.layer_ids, num_tokens=min(longest, run.context_length))
    share = pending[endpoint.share or slice(0)]
    if not share:
        return

    progress = tqdm(
        desc="generate" if len(share) == len(pending) else "generate (first node)",
        total=len(share),
        unit="answer",
        smoothing=0,
        mininterval=1,
        disable=not run.process_group.is_main,
    )
    with progress, endpoint.explaining_failure():
        for entry, hidden_states in _answer_all(run, endpoint, share, caching):
            if hidden_states:
                caching.store(entry, with_final_norm(hidden_states, run.layerless_target))
            progress.update()
            yield [entry]


def endpoint_settings(run: Run, endpoint: Endpoint) -> ServerSettings:
    """Returns the settings with which a `CompletionClient` uses the run's vLLM."""
    config = run.config
    return replace(
        config.generate.server,
        url=endpoint.url,
        model=endpoint.model,
        concurrency=config.vllm.concurrency,
        timeout_seconds=config.vllm.timeout_seconds,
        retries=endpoint.retries,
        allow_text=False,
    )


def _answer_all(
    run: Run, endpoint: Endpoint, prompts: PromptTable, caching: HiddenStateCaching
) -> Iterator[tuple[JournalEntry, HiddenStates]]:
    """Yields each answer with the states to store, of which the final layer's come before the final norm."""
    client = CompletionClient(
        endpoint_settings(run, endpoint), run.source, run.sampling(run.config.generate), endpoint.key
    )

    states_client = _checked_states_client(run, endpoint, prompts, caching.layer_ids)

    def request_answer(prompt: Prompt) -> tuple[JournalEntry, HiddenStates]:
        layer_ids = caching.layer_ids_for(prompt) if states_client else []
        options = {"kv_transfer_params": {"include_output_tokens": True}} if layer_ids else {}
        max_new_tokens = max_answer_length(run, prompt)
        try:
            reply = client.send(prompt.token_ids, max_new_tokens, request_seed(run, prompt), **options)
            answer_ids, finish_reason = client.read_answer(reply, prompt.token_ids, max_new_tokens)
        except RequestRefused as error:
            raise UserError(f"The prompt at {prompt.place}: {error}") from None
        entry = JournalEntry(prompt.row_id, prompt.token_ids, answer_ids, finish_reason)

        if states_client and layer_ids:
            return entry, states_client.read_reply(reply, prompt.token_ids + answer_ids[:-1], layer_ids)
        discard_states(reply)
        return entry, {}

    return client.answer_all(prompts, request_answer)


def _checked_states_client(
    run: Run, endpoint: Endpoint, prompts: PromptTable, layer_ids: list[int]
) -> HiddenStateClient | None:
    """Returns None if no states are stored. The user's own server need not give any for the answers to be written."""
    if not layer_ids:
        return None

    client = HiddenStateClient(endpoint, run.config.vllm, run.source)
    texts = [prompt.token_ids for prompt in prompts[:NUM_CHECKED_TEXTS]]
    try:
        check_hidden_states(client, run.layerless_target, texts, layer_ids)
    except WrongLayers as error:
        if not run.config.stage_spec.makes_only_corpus:
            raise
        log.warning("No hidden states are cached, and training will need them: %s", error)
        return None
    return client

"""Answers prompts through the OpenAI-compatible server of `generate.server.url`, which gives no hidden states."""

import logging
from collections.abc import Iterator

from numpy.typing import NDArray
from tqdm import tqdm

from specalign.data.journal import JournalEntry
from specalign.data.prompt_table import PromptTable
from specalign.data.prompts import Prompt
from specalign.engines.completions import CompletionClient
from specalign.engines.connection import RequestRefused
from specalign.generation.request_settings import max_answer_length, request_seed
from specalign.utils.errors import UserError, require
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


def answer_with_server(run: Run, prompts: PromptTable, is_answered: NDArray) -> Iterator[list[JournalEntry]]:
    """Yields each answer as soon as it arrives, or an empty list for a prompt that the server refuses.

    `is_answered` says which prompts an earlier command has already answered.
    """
    settings = run.config.generate
    client = CompletionClient(settings.server, run.source, run.sampling(settings))
    refused_row_ids = []

    def request_answer(prompt: Prompt) -> list[JournalEntry]:
        max_new_tokens = max_answer_length(run, prompt)
        try:
            answer_ids, finish_reason = client.answer(prompt.token_ids, max_new_tokens, request_seed(run, prompt))
        except RequestRefused as error:
            refused_row_ids.append(prompt.row_id)
            require(
                len(refused_row_ids) <= settings.server.max_failed_rows,
                f"The prompt at {prompt.place}: {error}\n"
                "To go on without such rows, raise generate.server.max_failed_rows.",
            )
            log.warning("The prompt at %s is left out: %s", prompt.place, error)
            return []
        except UserError as error:
            raise UserError(f"The prompt at {prompt.place}: {error}") from None
        return [JournalEntry(prompt.row_id, prompt.token_ids, answer_ids, finish_reason)]

    yield from tqdm(
        client.answer_all(prompts[~is_answered], request_answer),
        desc="generate",
        total=len(prompts),
        initial=int(is_answered.sum()),
        unit="answer",
        smoothing=0,
        mininterval=1,
    )

    if client.gave_text:
        log.warning("The server gave only text. It was tokenised again, so some ids may not be those that it wrote.")

"""The two ways to answer prompts. Each yields answers as soon as they are finished, and skips those that are done."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from specalign.data.hidden_state_store import write_hidden_states
from specalign.data.journal import JournalEntry
from specalign.data.prompts import Prompt
from specalign.decoding.plain_batch import PlainRequest, generate_plain
from specalign.engines.completions import CompletionClient
from specalign.engines.connection import RequestRefused
from specalign.utils.errors import UserError, require
from specalign.utils.files import derive_seed
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# Larger groups keep the batch full for longer; more of them keep more ranks busy, and lose less to a kill.
_NUM_GROUPS, _MAX_BATCHES_A_GROUP = 16, 8


@dataclass(frozen=True)
class Caching:
    folder: Path
    aux_layer_ids: Sequence[int]
    budget_bytes: float
    row_ids: Collection[int]  # the rows that training reads


def _seed(run: Run, prompt: Prompt) -> int:
    return derive_seed(run.config.seed, prompt.row_id)


def _room(run: Run, prompt: Prompt) -> int:
    return min(run.config.generate.max_new_tokens, run.context_length - len(prompt.token_ids))


def answer_locally(
    run: Run, prompts: Sequence[Prompt], done: set[int], caching: Caching
) -> Iterator[list[JournalEntry]]:
    settings, process_group, target = run.config.generate, run.process_group, run.target
    ordered = sorted(prompts, key=lambda prompt: -len(prompt.token_ids))
    cached = _rows_that_fit(run, ordered, caching)
    # Neither ranks nor kills may change a result. Where a row's neighbours can, they are fixed in advance.
    if all(process_group.gather(target.is_batch_invariant)):
        streams = [
            [prompt for prompt in ordered if prompt.row_id not in done][process_group.rank :: process_group.size]
        ]
    else:
        size = min(max(len(ordered) // _NUM_GROUPS, settings.batch_size), _MAX_BATCHES_A_GROUP * settings.batch_size)
        groups = (ordered[start : start + size] for start in range(0, len(ordered), size))
        streams = [group for group in groups if any(p.row_id not in done for p in group)][
            process_group.rank :: process_group.size
        ]
    total = sum(map(len, streams)) * settings.max_new_tokens
    bar = {"desc": "generate" if process_group.size == 1 else "generate (rank 0)", "disable": not process_group.is_main}
    options = settings.batch_size, settings.max_new_tokens, run.sampling(settings), run.source.stop_ids
    with tqdm(total=total, unit="token", smoothing=0, mininterval=1, **bar) as progress, target.independent_passes():
        for stream in streams:
            requests = [
                PlainRequest(p.token_ids, _seed(run, p), caching.aux_layer_ids if p.row_id in cached else ())
                for p in stream
            ]
            for index, answer in generate_plain(target, requests, *options, progress.update):
                prompt = stream[index]
                write_hidden_states(caching.folder, prompt.row_id, answer.hidden_states)
                yield [JournalEntry(prompt.row_id, prompt.token_ids, answer.token_ids, answer.finish_reason)]


def _rows_that_fit(run: Run, prompts: Sequence[Prompt], caching: Caching) -> set[int]:
    """Those whose features are kept. Answers are taken to reach the cap, so the choice does not wait for them."""
    target, bytes_left, cached = run.target, caching.budget_bytes, set()
    token_bytes = max(target.head.hidden_size, target.config.hidden_size) * target.placement.dtype.itemsize
    for prompt in prompts:
        if prompt.row_id in caching.row_ids:
            # The constant covers a tensor's entry in its file's header.
            bytes_left -= len(caching.aux_layer_ids) * (
                (len(prompt.token_ids) + _room(run, prompt)) * token_bytes + 256
            )
            if bytes_left >= 0:
                cached.add(prompt.row_id)
    return cached


def answer_remotely(run: Run, prompts: Sequence[Prompt], done: set[int]) -> Iterator[list[JournalEntry]]:
    settings = run.config.generate
    server = CompletionClient(settings.server, run.source, run.sampling(settings))
    refused = []

    def answer(prompt: Prompt) -> list[JournalEntry]:
        try:
            answered = server.answer(prompt.token_ids, _room(run, prompt), _seed(run, prompt))
        except RequestRefused as error:
            refused.append(prompt.row_id)
            remedy = "To go on without such rows, raise generate.server.max_failed_rows."
            require(len(refused) <= settings.server.max_failed_rows, f"The prompt at {prompt.place}: {error}\n{remedy}")
            log.warning("The prompt at %s is left out: %s", prompt.place, error)
            return []
        except UserError as error:
            raise UserError(f"The prompt at {prompt.place}: {error}") from None
        return [JournalEntry(prompt.row_id, prompt.token_ids, *answered)]

    pending = [prompt for prompt in prompts if prompt.row_id not in done]
    answers = server.answer_all(pending, answer)
    yield from tqdm(answers, "generate", len(prompts), initial=len(done), unit="answer", smoothing=0, mininterval=1)
    if server.gave_text:
        log.warning("The server gave only text. It was tokenised again, so some ids may not be those that it wrote.")

"""The two ways to answer prompts. Each yields answers as soon as they are finished, and skips those that are done."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from specalign.data.features import write_features
from specalign.data.journal import Entry
from specalign.data.prompts import Prompt
from specalign.decoding.batch import answer_batch
from specalign.decoding.server import RowRefused, Server
from specalign.errors import UserError, require
from specalign.files import digest
from specalign.stages.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caching:
    folder: Path
    taps: Sequence[int]
    budget_bytes: float
    row_ids: Collection[int]  # the rows that training reads


def _seed(run: Run, prompt: Prompt) -> int:
    return int(digest([run.config.seed, prompt.row_id]), 16)


def _room(run: Run, prompt: Prompt) -> int:
    return min(run.config.generate.max_new_tokens, run.context_length - len(prompt.token_ids))


def answer_locally(run: Run, prompts: Sequence[Prompt], done: set[int], caching: Caching) -> Iterator[list[Entry]]:
    """The batches, and which of them are cached, are fixed in advance. So neither ranks nor kills change a result."""
    settings, world, target = run.config.generate, run.world, run.target
    # Longest first, so that a batch too large for memory fails at the start.
    ordered = sorted(prompts, key=lambda prompt: -len(prompt.token_ids))
    token_bytes = max(target.hidden_size, target.config.hidden_size) * target.placement.dtype.itemsize
    pending, bytes_left = [], caching.budget_bytes
    for start in range(0, len(ordered), settings.batch_size):
        batch, cached = ordered[start : start + settings.batch_size], set()
        for prompt in batch:
            if prompt.row_id in caching.row_ids:
                # As if the answer reached the cap. The constant covers a tensor's entry in its file's header.
                bytes_left -= len(caching.taps) * ((len(prompt.token_ids) + _room(run, prompt)) * token_bytes + 256)
                cached |= {prompt.row_id} if bytes_left >= 0 else set()
        if any(prompt.row_id not in done for prompt in batch):
            pending.append((batch, cached))
    own = pending[world.rank :: world.size]
    total = sum(len(batch) for batch, _ in own) * settings.max_new_tokens
    bar = {"desc": "generate" if world.size == 1 else "generate (rank 0)", "disable": not world.is_main}
    with tqdm(total=total, unit="token", smoothing=0, mininterval=1, **bar) as progress, target.uneven_passes():
        for batch, cached in own:
            answers = answer_batch(
                target,
                [prompt.token_ids for prompt in batch],
                [_seed(run, prompt) for prompt in batch],
                settings.max_new_tokens,
                run.sampling(settings),
                run.source.stop_ids,
                caching.taps if cached else (),
                progress.update,
            )
            pairs = list(zip(batch, answers, strict=True))
            write_features(caching.folder, {p.row_id: answer.features for p, answer in pairs if p.row_id in cached})
            yield [Entry(p.row_id, p.token_ids, answer.token_ids, answer.finish_reason) for p, answer in pairs]


def answer_remotely(run: Run, prompts: Sequence[Prompt], done: set[int]) -> Iterator[list[Entry]]:
    settings = run.config.generate
    server = Server(settings.server, run.source, run.sampling(settings))
    refused = []

    def answer(prompt: Prompt) -> list[Entry]:
        try:
            answered = server.answer(prompt.token_ids, _room(run, prompt), _seed(run, prompt))
        except RowRefused as error:
            refused.append(prompt.row_id)
            remedy = "To go on without such rows, raise generate.server.max_failed_rows."
            require(len(refused) <= settings.server.max_failed_rows, f"Row {prompt.row_id + 1}: {error}\n{remedy}")
            log.warning("Row %d is left out: %s", prompt.row_id + 1, error)
            return []
        except UserError as error:
            raise UserError(f"Row {prompt.row_id + 1}: {error}") from None
        return [Entry(prompt.row_id, prompt.token_ids, *answered)]

    pending = [prompt for prompt in prompts if prompt.row_id not in done]
    answers = server.answer_all(pending, answer)
    yield from tqdm(answers, "generate", len(prompts), initial=len(done), unit="answer", smoothing=0, mininterval=1)
    if server.gave_text:
        log.warning("The server gave only text. It was tokenised again, so some ids may not be those that it wrote.")

"""Answers prompts with the local target, and caches its hidden states for training."""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from specalign.data.journal import JournalEntry
from specalign.data.prompt_table import PromptTable
from specalign.data.prompts import Prompt
from specalign.decoding.finite import NonFiniteLogits
from specalign.decoding.generate import generate_plain
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request, RequestOutput
from specalign.generation.batch_size import free_gpu_bytes, split_by_batch_size
from specalign.generation.caching import HiddenStateCaching
from specalign.generation.request_settings import request_seed
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.utils.errors import UserError
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# These two bound the size of a fixed group of prompts. A larger group keeps the batch full for longer. Smaller groups
# keep more ranks busy, and lose less work when the process is killed.
_PREFERRED_NUM_GROUPS = 16
_MAX_BATCHES_PER_GROUP = 8

# Only one group's prompts are in memory at a time. The batch runs empty at the end of each group.
_MAX_GROUP_SIZE = 8192


def answer_locally(
    run: Run, prompts: PromptTable, is_answered: NDArray, caching: HiddenStateCaching
) -> Iterator[list[JournalEntry]]:
    """Yields each answer of this rank's share of the prompts as soon as it is finished. Every rank must call it.

    `is_answered` says which prompts an earlier command has already answered.
    """
    settings = run.config.generate
    target = run.target
    sampling = run.sampling(settings)

    longest_first = np.argsort(-prompts.prompt_lengths(), kind="stable")
    groups = _groups_for_this_rank(run, prompts[longest_first], is_answered[longest_first])

    progress = tqdm(
        desc="generate" if run.process_group.size == 1 else "generate (rank 0)",
        total=sum(len(group) for group in groups) * settings.max_new_tokens,
        unit="token",
        smoothing=0,
        mininterval=1,
        disable=not run.process_group.is_main,
    )
    decoder = Decoder(target)
    # Stock kernels may round differently on another number of threads, and a corpus must be reproducible.
    decoder.follows_load &= target.is_batch_invariant
    log.info("generate: graphs are %s.", decoder.kernel_path["graphs"])

    def request_for(prompt: Prompt) -> Request:
        return Request(
            prompt=prompt.token_ids,
            max_new_tokens=settings.max_new_tokens,
            sampling=sampling,
            stop_ids=run.source.stop_ids,
            seed=request_seed(run, prompt),
            aux_layer_ids=caching.layer_ids_for(prompt),
        )

    with progress, target.independent_passes():
        for group in groups:
            requests = [request_for(prompt) for prompt in group]
            try:
                for index, output in _answer_group(decoder, requests, settings.batch_size, progress.update):
                    prompt = group[index]
                    entry = JournalEntry(prompt.row_id, prompt.token_ids, output.token_ids, output.finish_reason)
                    caching.store(entry, output.hidden_states)
                    yield [entry]
            except NonFiniteLogits as error:
                raise UserError(f"The prompt at {group[requests.index(error.request)].place}: {error}") from None
    target.cache.release()


def _answer_group(
    decoder: Decoder, requests: list[Request], batch_size: int | None, on_progress: Callable[[int], object]
) -> Iterator[tuple[int, RequestOutput]]:
    """Yields each request's index and output. The requests are sorted, longest prompt first."""
    target = decoder.target
    if batch_size is not None:
        yield from generate_plain(target, requests, batch_size, on_progress, decoder)
        return

    for indices, size_that_fits in split_by_batch_size(target, requests):
        if free_gpu_bytes(target.device) is not None:
            log.info("generate: %d prompts, %d at a time, as free memory allows.", len(indices), size_that_fits)
        part = requests[indices.start : indices.stop]
        for index, output in generate_plain(target, part, size_that_fits, on_progress, decoder):
            yield indices[index], output
        # The next size is chosen from the memory that this frees.
        target.cache.release()
        decoder.graphs.clear()


def _groups_for_this_rank(run: Run, prompts: PromptTable, is_answered: NDArray) -> list[PromptTable]:
    """Returns the groups of prompts that this rank answers. Each group is one call of continuous batching.

    With batch-invariant kernels, an answer does not depend on the other sequences in its batch. The groups are then
    large and hold only missing prompts, and a kill loses only the sequences in flight.

    With other kernels it may, through rounding. So that neither the number of ranks nor a restart changes an answer,
    the groups are then fixed in advance, and a group that was interrupted is answered again from its start. A batch
    size that follows a GPU's free memory would change the rounding anyway, so it has no fixed groups.
    """
    process_group = run.process_group
    this_rank = slice(process_group.rank, None, process_group.size)
    batch_size = run.config.generate.batch_size

    is_invariant = all(process_group.gather(run.target.is_batch_invariant))
    follows_memory = batch_size is None and free_gpu_bytes(run.target.device) is not None
    if follows_memory:
        log.info(
            "generate: rounding depends on the batch, so a near-tie may be answered differently after a restart or on "
            "other GPUs. Set generate.batch_size to get the same corpus every time."
        )
    if is_invariant or follows_memory:
        pending = prompts[~is_answered][this_rank]
        return [pending[start : start + _MAX_GROUP_SIZE] for start in range(0, len(pending), _MAX_GROUP_SIZE)]

    batch_size = batch_size or CPU_BATCH_SIZE
    group_size = max(len(prompts) // _PREFERRED_NUM_GROUPS, batch_size)
    group_size = min(group_size, _MAX_BATCHES_PER_GROUP * batch_size)

    groups = [slice(start, start + group_size) for start in range(0, len(prompts), group_size)]
    unfinished = [prompts[group] for group in groups if not is_answered[group].all()]
    return unfinished[this_rank]

"""Answers prompts with the local target, and caches its hidden states for training."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from specalign.data.hidden_state_store import write_hidden_states
from specalign.data.journal import JournalEntry
from specalign.data.prompts import Prompt
from specalign.decoding.generate import generate_plain
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request, RequestOutput
from specalign.generation.batch_size import free_gpu_bytes, split_by_batch_size
from specalign.generation.request_settings import max_answer_length, request_seed
from specalign.planning.generation import CPU_BATCH_SIZE
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# These two bound the size of a fixed group of prompts. A larger group keeps the batch full for longer. Smaller groups
# keep more ranks busy, and lose less work when the process is killed.
_PREFERRED_NUM_GROUPS = 16
_MAX_BATCHES_PER_GROUP = 8

_TENSOR_HEADER_BYTES = 256  # covers one tensor's entry in the header of a safetensors file


@dataclass(frozen=True)
class HiddenStateCaching:
    """Says which hidden states are written to disk while the answers are generated."""

    folder: Path
    aux_layer_ids: Sequence[int]
    budget_bytes: float
    row_ids: Collection[int]  # of the examples that training reads


def answer_locally(
    run: Run, prompts: Sequence[Prompt], answered: set[int], caching: HiddenStateCaching
) -> Iterator[list[JournalEntry]]:
    """Yields each answer of this rank's share of the prompts as soon as it is finished. Every rank must call it.

    `answered` has the row ids of the prompts that an earlier command has already answered.
    """
    settings = run.config.generate
    target = run.target
    sampling = run.sampling(settings)

    longest_first = sorted(prompts, key=lambda prompt: -len(prompt.token_ids))
    cached_row_ids = _row_ids_within_budget(run, longest_first, caching)
    groups = _groups_for_this_rank(run, longest_first, answered)

    progress = tqdm(
        desc="generate" if run.process_group.size == 1 else "generate (rank 0)",
        total=sum(len(group) for group in groups) * settings.max_new_tokens,
        unit="token",
        smoothing=0,
        mininterval=1,
        disable=not run.process_group.is_main,
    )
    decoder = Decoder(target)
    log.info("generate: graphs are %s.", decoder.kernel_path["graphs"])

    def request_for(prompt: Prompt) -> Request:
        return Request(
            prompt=prompt.token_ids,
            max_new_tokens=settings.max_new_tokens,
            sampling=sampling,
            stop_ids=run.source.stop_ids,
            seed=request_seed(run, prompt),
            aux_layer_ids=caching.aux_layer_ids if prompt.row_id in cached_row_ids else (),
        )

    with progress, target.independent_passes():
        for group in groups:
            requests = [request_for(prompt) for prompt in group]
            for index, output in _answer_group(decoder, requests, settings.batch_size, progress.update):
                prompt = group[index]
                write_hidden_states(caching.folder, prompt.row_id, output.hidden_states)
                yield [JournalEntry(prompt.row_id, prompt.token_ids, output.token_ids, output.finish_reason)]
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


def _groups_for_this_rank(run: Run, prompts: list[Prompt], answered: set[int]) -> list[list[Prompt]]:
    """Returns the groups of prompts that this rank answers. Each group is one call of continuous batching.

    With batch-invariant kernels, an answer does not depend on the other sequences in its batch. All missing prompts
    are then one group, and a kill loses only the sequences in flight.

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
        pending = [prompt for prompt in prompts if prompt.row_id not in answered]
        return [pending[this_rank]]

    batch_size = batch_size or CPU_BATCH_SIZE
    group_size = max(len(prompts) // _PREFERRED_NUM_GROUPS, batch_size)
    group_size = min(group_size, _MAX_BATCHES_PER_GROUP * batch_size)

    groups = [prompts[start : start + group_size] for start in range(0, len(prompts), group_size)]
    unfinished = [group for group in groups if any(prompt.row_id not in answered for prompt in group)]
    return unfinished[this_rank]


def _row_ids_within_budget(run: Run, prompts: Sequence[Prompt], caching: HiddenStateCaching) -> set[int]:
    """Chooses the examples whose hidden states are cached.

    Every answer is assumed to reach its length limit, so that the choice can be made before any is generated.
    """
    target = run.target
    width = max(target.head.hidden_size, target.config.hidden_size)
    bytes_per_token = width * target.placement.dtype.itemsize

    bytes_left = caching.budget_bytes
    cached_row_ids = set()
    for prompt in prompts:
        if prompt.row_id not in caching.row_ids:
            continue
        num_tokens = len(prompt.token_ids) + max_answer_length(run, prompt)
        bytes_left -= len(caching.aux_layer_ids) * (num_tokens * bytes_per_token + _TENSOR_HEADER_BYTES)
        if bytes_left >= 0:
            cached_row_ids.add(prompt.row_id)
    return cached_row_ids

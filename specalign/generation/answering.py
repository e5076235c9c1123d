"""Answers prompts with the local target, and caches its hidden states for training."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from specalign.data.hidden_state_store import write_hidden_states
from specalign.data.journal import JournalEntry
from specalign.data.prompts import Prompt
from specalign.decoding.plain_batch import PlainRequest, generate_plain
from specalign.generation.request_settings import max_answer_length, request_seed
from specalign.workspace.run import Run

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
    with progress, target.independent_passes():
        for group in groups:
            requests = []
            for prompt in group:
                aux_layer_ids = caching.aux_layer_ids if prompt.row_id in cached_row_ids else ()
                requests.append(PlainRequest(prompt.token_ids, request_seed(run, prompt), aux_layer_ids))

            outputs = generate_plain(
                target,
                requests,
                settings.batch_size,
                settings.max_new_tokens,
                sampling,
                run.source.stop_ids,
                progress.update,
            )
            for index, output in outputs:
                prompt = group[index]
                write_hidden_states(caching.folder, prompt.row_id, output.hidden_states)
                yield [JournalEntry(prompt.row_id, prompt.token_ids, output.token_ids, output.finish_reason)]


def _groups_for_this_rank(run: Run, prompts: list[Prompt], answered: set[int]) -> list[list[Prompt]]:
    """Returns the groups of prompts that this rank answers. Each group is one call of continuous batching.

    Neither the number of ranks nor a restart may change an answer. With batch-invariant kernels, the prompts can be
    batched in any way. With other kernels, an answer may depend on the sequences in its batch, so the groups are
    fixed in advance, and a group that was interrupted is answered again from its start.
    """
    process_group = run.process_group
    this_rank = slice(process_group.rank, None, process_group.size)

    if all(process_group.gather(run.target.is_batch_invariant)):
        pending = [prompt for prompt in prompts if prompt.row_id not in answered]
        return [pending[this_rank]]

    batch_size = run.config.generate.batch_size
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

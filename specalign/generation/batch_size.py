"""Chooses how many prompts are answered at once, where `generate.batch_size` leaves that open."""

from collections.abc import Iterator, Sequence

import torch

from specalign.decoding.request import Request
from specalign.planning.generation import CPU_BATCH_SIZE, batch_size_that_fits
from specalign.target import probes
from specalign.target.runner import ModelRunner


def free_gpu_bytes(device: torch.device) -> int | None:
    """Returns the memory that is free on a GPU, PyTorch's unused reserve included, or None for a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes


def split_by_batch_size(target: ModelRunner, requests: Sequence[Request]) -> Iterator[tuple[range, int]]:
    """Divides requests, longest prompt first, into runs of indices, and gives each run the batch size that fits.

    Every slot is as long as the longest sequence of its run. So a run ends once sequences are half as long, and a few
    long prompts do not keep the batch small for all the rest. The memory is measured anew before each run.
    """
    if free_gpu_bytes(target.device) is None:
        yield range(len(requests)), CPU_BATCH_SIZE
        return

    lengths = [min(len(request.prompt) + request.max_new_tokens, target.context_length) for request in requests]
    cache_sizes = probes.cache_sizes(target)

    reserved_bytes = target.shards.gathered_bytes if target.shards else 0

    start = 0
    while start < len(requests):
        end = next(
            (index for index in range(start, len(requests)) if 2 * lengths[index] <= lengths[start]), len(requests)
        )
        batch_size = batch_size_that_fits(
            target.source,
            target.placement.dtype,
            free_bytes=(free_gpu_bytes(target.device) or 0) - reserved_bytes,
            length=lengths[start],
            num_stored_layers=max(len(request.aux_layer_ids) for request in requests[start:end]),
            cache_sizes=cache_sizes,
        )
        yield range(start, end), batch_size
        start = end

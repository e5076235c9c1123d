"""Allocates the memory for packed weights."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

# Chunks stop growing at this size. A larger tensor gets a chunk of exactly its size.
_MAX_CHUNK_BYTES = 256 << 20
# Every tensor starts on a cache line.
_ALIGNMENT_BYTES = 64


class Arena:
    """Allocates tensors end to end on huge pages, where the system has them. They are read faster than small pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)  # the unused end of the current chunk
        self._next_chunk_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns an uninitialised CPU tensor, as `torch.empty` does."""
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype)

        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._free):
            self._map_chunk(max(num_bytes, self._next_chunk_bytes))

        memory = self._free[:num_bytes]
        padding = -num_bytes % _ALIGNMENT_BYTES
        self._free = self._free[num_bytes + padding :]
        return memory.view(dtype).view(shape)

    def _map_chunk(self, num_bytes: int) -> None:
        chunk = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            chunk.madvise(mmap.MADV_HUGEPAGE)
        self._free = torch.frombuffer(chunk, dtype=torch.uint8)

        # Chunks grow with the model. The part of a chunk that is never written takes no memory.
        self._next_chunk_bytes = min(self._next_chunk_bytes + num_bytes, _MAX_CHUNK_BYTES)

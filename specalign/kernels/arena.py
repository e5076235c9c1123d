"""Memory for packed weights."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_MAX_CHUNK_BYTES = 256 << 20


class Arena:
    """Lays tensors end to end on huge pages where the system offers them, which stream faster than small ones."""

    def __init__(self) -> None:
        self._free, self._num_mapped = torch.empty(0, dtype=torch.uint8), 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype)
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            # Chunks grow with the model, and the part of one that is never written takes no memory.
            chunk = mmap.mmap(-1, max(size, self._num_mapped), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self._num_mapped = min(self._num_mapped + len(chunk), _MAX_CHUNK_BYTES)
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        place, self._free = self._free[:size], self._free[size + -size % 64 :]
        return place.view(dtype).view(shape)

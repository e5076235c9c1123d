"""Decides when memory that is no longer used goes back to the operating system."""

import ctypes
import gc
import sys

import torch

# The numbers of two of glibc's `mallopt` parameters, and the largest value that it takes for the second.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MMAP_THRESHOLD = 32 << 20

_MAX_KEPT_BYTES = 1 << 30


def release_memory() -> None:
    """Collects garbage, and then empties PyTorch's CUDA cache and the C allocator's free lists."""
    gc.collect()

    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()

    # glibc holds on to the memory of freed tensors, so the peaks of successive stages would add up.
    if glibc := _glibc():
        glibc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Has the C allocator keep freed memory until `release_memory`.

    By default it returns a training step's gradients to the system, and the next step faults every page in again.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
        glibc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None  # musl has none

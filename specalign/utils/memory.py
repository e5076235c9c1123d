"""Gives memory that is no longer used back to the operating system."""

import ctypes
import gc
import sys

import torch


def release_memory() -> None:
    """Collects garbage, and then empties PyTorch's CUDA cache and the C allocator's free lists."""
    gc.collect()

    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()

    # glibc holds on to the memory of freed tensors, so the peaks of successive stages would add up.
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # musl has none
            libc.malloc_trim(0)

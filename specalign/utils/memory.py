"""Gives memory that is no longer used back to the system."""

import ctypes
import gc
import sys

import torch


def release_memory() -> None:
    """glibc keeps freed tensors for itself, which would add up every stage's peak."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)

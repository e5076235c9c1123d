"""Estimates the memory that decoding takes, and from it the batch size for `stage=generate` on a GPU."""

import torch

from specalign.decoding.scheduler import prefill_chunk_size
from specalign.target.architecture import layer_sizes
from specalign.target.cache import round_capacity
from specalign.target.sizes import CacheSizes, estimate_cache_sizes
from specalign.target.source import ModelSource

# A CPU is limited by arithmetic at this batch size, and a GPU at this one, so more would be no faster.
CPU_BATCH_SIZE = 32
MAX_GPU_BATCH_SIZE = 512

# The share of a GPU's free memory that is planned for. The rest is for the graphs, and for fragmentation.
_USABLE_SHARE = 0.85

# The fp32 copies of a sequence's logits while its next token is sampled. Sorting them for top-p takes the most.
_SAMPLING_LOGIT_COPIES = 6


def sequence_bytes(
    target: ModelSource,
    dtype: torch.dtype,
    length: int,
    num_stored_layers: int,
    cache_sizes: CacheSizes | None = None,
) -> int:
    """Counts one slot of the cache, with the hidden states of this many layers, and its sequence's logits.

    `cache_sizes` is for sizes that have been measured. By default they are estimated from the config.
    """
    config = target.text_config
    cache_sizes = cache_sizes or estimate_cache_sizes(target, dtype)
    hidden_states = num_stored_layers * config.hidden_size * dtype.itemsize
    logits = _SAMPLING_LOGIT_COPIES * torch.float32.itemsize * config.vocab_size
    return round_capacity(length) * (cache_sizes.per_token + hidden_states) + cache_sizes.recurrent + logits


def layer_activation_bytes(target: ModelSource, num_tokens: int, dtype: torch.dtype) -> int:
    """Counts the activations of one of the target's layers. Without gradients, only one layer's exist at a time."""
    sizes = layer_sizes(target.text_config, target.text_config.hidden_size)
    # Three tensors as wide as the MLP (the gate, the up projection and their product), and six as wide as the model.
    per_token = 3 * sizes["intermediate_size"] + 6 * sizes["hidden_size"]
    return num_tokens * per_token * dtype.itemsize


def batch_size_that_fits(
    target: ModelSource,
    dtype: torch.dtype,
    free_bytes: float,
    length: int,
    num_stored_layers: int,
    cache_sizes: CacheSizes | None = None,
) -> int:
    """Returns how many sequences of `length` tokens fit in a GPU's free memory, and at least 1."""
    prefill = layer_activation_bytes(target, prefill_chunk_size("cuda"), dtype)
    per_sequence = sequence_bytes(target, dtype, length, num_stored_layers, cache_sizes)
    return max(1, min(MAX_GPU_BATCH_SIZE, int((_USABLE_SHARE * free_bytes - prefill) // per_sequence)))

"""Runs an unchanged transformers model over a `SlotCache`, through transformers' `AttentionInterface`.

The model is given the batch as one row of tokens, with their positions and with no mask. Its attention layers call
`_attention_forward`, which finds the cache and the step in a context variable, as vLLM's attention does. So a compiled
layer sees none of them, and one compilation serves every layer, batch size and context length.

A model with recurrent layers is given one row for each sequence instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from specalign.kernels.attention import choose_attention
from specalign.kernels.attention_inputs import AttentionOptions
from specalign.kernels.path import KernelPath
from specalign.target.cache import SlotCache
from specalign.target.step import Step
from specalign.target.step_cache import StepCache

_IMPLEMENTATION = "specalign_slots"

# Arguments that a model may pass to its attention function, and whose values the step already has.
_IGNORED_ARGUMENTS = ("position_ids", "cache_position", "sliding_window")


class PassThroughCache(StepCache):
    """Stands in for the model's KV cache, and stores nothing. The attention function stores the keys and values."""

    def __init__(self, reported_length: int = 0) -> None:
        super().__init__(layers=[])
        self._reported_length = reported_length

    def current_pass(self) -> tuple[SlotCache, Step]:
        active = active_step()
        assert active is not None
        return active.cache, active.step

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        """Returns a length that is wrong, so a model whose output depends on it fails the load-time trial."""
        return self._reported_length


@dataclass
class ActiveStep:
    """Holds the pass that is running."""

    cache: SlotCache
    step: Step
    windows: Sequence[int | None]  # the sliding window of each layer that has attention
    num_layers_run: int = 0
    kernel_path: KernelPath | None = None  # of the attention op, once a layer has called it


_active_step: ContextVar[ActiveStep | None] = ContextVar("active_step", default=None)


def active_step() -> ActiveStep | None:
    """Returns the pass over a slot cache that this thread is running, or None in any other pass."""
    return _active_step.get()


@contextmanager
def attending_to_slots(config: Any, active: ActiveStep) -> Iterator[None]:
    """Makes the model with this config attend over `active.cache` inside the block."""
    own_implementation = config._attn_implementation
    config._attn_implementation = _IMPLEMENTATION
    token = _active_step.set(active)
    try:
        yield
    finally:
        _active_step.reset(token)
        config._attn_implementation = own_implementation


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface. The inputs are [rows, heads, columns, head size]."""
    unknown = [name for name, item in kwargs.items() if name not in _IGNORED_ARGUMENTS and isinstance(item, Tensor)]
    if attention_mask is not None or unknown:
        raise ValueError(f"its attention also takes {', '.join(unknown) or 'a mask that the model builds itself'}")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = _opaque_attend if torch.compiler.is_compiling() else _attend
    return attend(query, key, value, s_aux, scale, softcap), None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, soft_cap: float | None
) -> Tensor:
    """Stores the next layer's keys and values, and returns its attention output [rows, columns, heads, size]."""
    active = active_step()
    assert active is not None
    layer_index = active.num_layers_run
    active.num_layers_run += 1

    def by_sequence(heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).reshape(*active.step.entries.shape, heads.shape[1], heads.shape[3])

    keys, values = active.cache.write_layer(layer_index, active.step, by_sequence(key), by_sequence(value))

    group_size = query.shape[1] // key.shape[1]
    attention, active.kernel_path = choose_attention(query.device, query.dtype, query.shape[-1], group_size)
    options = AttentionOptions(scale=scale, window=active.windows[layer_index], soft_cap=soft_cap, sinks=sinks)
    attended = attention(by_sequence(query), keys, values, active.step.layout, options)
    return attended.reshape(len(query), -1, *attended.shape[2:]).contiguous()


# The op's write to the cache is hidden from the compiler, which would otherwise be free to copy the cache.
_opaque_attend = torch.library.custom_op("specalign::slot_attention", _attend, mutates_args=())


@_opaque_attend.register_fake
def _attend_shape(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, soft_cap: float | None
) -> Tensor:
    return query.new_empty((query.shape[0], query.shape[2], query.shape[1], value.shape[3]))


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)

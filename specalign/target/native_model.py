"""Runs a decoding step of a Llama-style model with its layers in C, and without the `forward` of transformers.

A layer's weights push the interpreter out of the CPU's caches, so any Python between two layers would be slow.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specalign.kernels.layer import FusedLayer, LayerCache, LayerStack, NativePass
from specalign.target.cache import SlotCache
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.model_output import ModelOutput
from specalign.target.step import Step


@dataclass(frozen=True)
class NativeModel:
    """Holds the native layers, and the model's own modules for what comes before and after them."""

    embedding: Any
    rotary: Any
    layers: Sequence[FusedLayer]
    final_norm: Any
    lm_head: Any

    def forward_step(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: SlotCache,
        step: Step,
        windows: Sequence[int | None],
        aux_layer_ids: Sequence[int],
        logits_at: slice | Tensor,
    ) -> ModelOutput:
        """Implements `BaseRunner.forward_step`. `windows` has each layer's sliding window."""
        states = self.embedding(tokens)
        cos, sin = self.rotary(states, positions)
        native_pass = NativePass(step.layout, cos, sin, cache.num_slots, cache.capacity)

        # A layer's hidden state is its input, so a new call to C starts at each layer that is asked for.
        hidden_states = {}
        boundaries = sorted({0, *aux_layer_ids, len(self.layers)} - {FINAL_LAYER_ID})
        for start, end in itertools.pairwise(boundaries):
            hidden_states[start] = states
            states = self._stack(start, end, cache, windows)(states, native_pass)

        final_states = self.final_norm(states)
        hidden_states[FINAL_LAYER_ID] = final_states
        if isinstance(logits_at, Tensor):
            logits = self.lm_head(final_states.flatten(0, 1)[logits_at, None])
        else:
            logits = self.lm_head(final_states[:, logits_at])
        return ModelOutput(logits, {layer_id: hidden_states[layer_id] for layer_id in aux_layer_ids})

    def _stack(self, start: int, end: int, cache: SlotCache, windows: Sequence[int | None]) -> LayerStack:
        key = (self.layers[start], end, *windows[start:end])
        if key not in cache.views:
            layer_caches = []
            for index in range(start, end):
                layer = self.layers[index]
                keys, values = cache.layer(index, layer.num_key_heads, layer.head_size, torch.float32)
                layer_caches.append(LayerCache(keys, values, windows[index]))
            cache.views[key] = LayerStack(self.layers[start:end], layer_caches)
        return cache.views[key]

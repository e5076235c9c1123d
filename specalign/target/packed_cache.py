"""Packs several sequences into one KV cache, so that one forward pass serves them all without padding.

The sequences share a single batch row, and the attention mask keeps them apart. `prefill` and `forward_sequences`
accept both packed sequences and sequences that have a `KVCache` to themselves.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specalign.target.cache import KVCache
from specalign.target.masks import additive_mask, chain_tree_mask
from specalign.target.model_output import ALL_POSITIONS, ModelOutput
from specalign.target.runner import ModelRunner

# The cache is compacted once more than this share of its slots belongs to no sequence.
_MAX_UNUSED_SHARE = 0.25

# The sequence index and the position of a slot that belongs to no sequence in the pass.
_UNUSED = -1


class PackedCacheView:
    """Lists the slots of a `PackedCache` that hold one sequence's tokens, in order.

    It rolls back through the same methods as a `KVCache`, but only edits the list and moves no keys or values.
    """

    def __init__(self, packed_cache: "PackedCache") -> None:
        self.packed_cache = packed_cache
        self.slots: list[int] = []

    @property
    def length(self) -> int:
        """The number of the sequence's tokens that are cached."""
        return len(self.slots)

    def rollback(self, prefix: int, path: Sequence[int] = ()) -> None:
        """Rolls back to the first `prefix` entries, followed by the entries at the offsets `path` after them."""
        self.slots[prefix:] = [self.slots[prefix + offset] for offset in path]

    def clear(self) -> None:
        self.slots = []


# Where one sequence's keys and values are: in a cache that holds nothing else, or in some slots of a packed cache.
SequenceCache = KVCache | PackedCacheView


class StepInput(NamedTuple):
    """Holds one sequence's arguments to `ModelRunner.forward_step`."""

    tokens: Tensor  # [nodes]
    kv_cache: SequenceCache
    tree_mask: Tensor | None = None  # [nodes, nodes]; None for a chain


class PackedCache:
    """Holds the keys and values of several sequences, interleaved in the order in which they were computed."""

    def __init__(self) -> None:
        self._cache = KVCache()
        self._sequences: list[PackedCacheView] = []

    def add(self, sequence: PackedCacheView, prefilled: KVCache) -> None:
        """Appends a copy of the entries in `prefilled`, and makes them the whole content of `sequence`."""
        sequence.clear()
        self._compact()

        first_slot = self._cache.length
        sequence.slots = list(range(first_slot, first_slot + prefilled.length))
        self._sequences.append(sequence)

        for index, layer in enumerate(prefilled.layers):
            if layer.is_initialized:
                keys = layer.keys[:, :, : layer.length]
                values = layer.values[:, :, : layer.length]
                self._cache.layer(index).update(keys, values)

    def forward(
        self,
        model: ModelRunner,
        sequences: Sequence[PackedCacheView],
        steps: Sequence[StepInput],
        aux_layer_ids: tuple[int, ...],
        last_only: bool,
    ) -> list[ModelOutput]:
        """Runs one pass over the new tokens of all the sequences, and returns each sequence's part of the output."""
        self._compact()
        first_slot = self._cache.length
        positions, mask = self._positions_and_mask(model, sequences, steps)

        # Sequence i's new tokens end at ends[i] in the concatenated input.
        ends = list(accumulate(len(step.tokens) for step in steps))
        tokens = torch.cat([step.tokens for step in steps])
        logits_at = model.tensor(ends) - 1 if last_only else ALL_POSITIONS
        output = model(
            tokens[None],
            self._cache,
            aux_layer_ids=aux_layer_ids,
            logits_at=logits_at,
            positions=positions[None],
            mask=mask,
        )

        # A drafter that runs only the target's first layers writes nothing to the others. Keep all equally long.
        new_length = first_slot + ends[-1]
        for layer in self._cache.filled_layers():
            layer.extend(new_length - layer.length)

        outputs = []
        start = 0
        for index, (sequence, end) in enumerate(zip(sequences, ends, strict=True)):
            sequence.slots += range(first_slot + start, first_slot + end)
            logits = output.logits[:, index : index + 1] if last_only else output.logits[:, start:end]
            hidden_states = {layer_id: states[:, start:end] for layer_id, states in output.hidden_states.items()}
            outputs.append(ModelOutput(logits, hidden_states))
            start = end
        return outputs

    def _positions_and_mask(
        self, model: ModelRunner, sequences: Sequence[PackedCacheView], steps: Sequence[StepInput]
    ) -> tuple[Tensor, Any]:
        """Returns the new tokens' positions [tokens], and their attention mask over the cached and the new slots.

        A new token attends to the cached tokens of its sequence, and to the new ones that its tree mask allows.
        """
        tree_masks = [chain_tree_mask(step.tokens) if step.tree_mask is None else step.tree_mask for step in steps]

        # A node attends to itself and its ancestors, so its row of the tree mask sums to its depth plus one.
        positions = torch.cat(
            [sequence.length + tree_mask.sum(-1) - 1 for sequence, tree_mask in zip(sequences, tree_masks, strict=True)]
        )

        sequence_of_slot, position_of_slot = self._describe_slots(sequences, model.device)
        sequence_of_token = model.tensor([index for index, step in enumerate(steps) for _ in range(len(step.tokens))])
        sees_cached = sequence_of_token[:, None] == sequence_of_slot
        sees_new = torch.block_diag(*tree_masks)

        mask = additive_mask(
            model.config,
            visible=torch.cat([sees_cached, sees_new], dim=1),
            positions=positions,
            keys=torch.cat([position_of_slot, positions]),
            dtype=model.placement.dtype,
        )
        return positions, mask

    def _describe_slots(self, sequences: Sequence[PackedCacheView], device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns, for each cached slot, the index of the sequence that it belongs to and its token's position."""
        sequence_of_slot, position_of_slot = torch.full((2, self._cache.length), _UNUSED)
        for index, sequence in enumerate(sequences):
            slots = torch.tensor(sequence.slots, dtype=torch.long)
            sequence_of_slot[slots] = index
            position_of_slot[slots] = torch.arange(sequence.length)
        return sequence_of_slot.to(device, non_blocking=True), position_of_slot.to(device, non_blocking=True)

    def _compact(self) -> None:
        """Frees the slots of rejected drafts and finished sequences, once there are enough to be worth the copy."""
        self._sequences = [sequence for sequence in self._sequences if sequence.slots]
        num_used = sum(sequence.length for sequence in self._sequences)
        if num_used >= (1 - _MAX_UNUSED_SHARE) * self._cache.length:
            return

        used_slots = sorted(slot for sequence in self._sequences for slot in sequence.slots)
        self._cache.rollback(prefix=0, path=used_slots)

        new_slot_of = {old: new for new, old in enumerate(used_slots)}
        for sequence in self._sequences:
            sequence.slots = [new_slot_of[slot] for slot in sequence.slots]


def prefill(
    model: ModelRunner, prompt: list[int], kv_cache: SequenceCache, aux_layer_ids: tuple[int, ...], logits_at: slice
) -> ModelOutput:
    """Runs the model over a prompt, whose keys and values replace whatever the sequence's cache held."""
    # A packed sequence is prefilled alone, and then copied into the packed cache.
    cache = kv_cache if isinstance(kv_cache, KVCache) else KVCache()
    cache.clear()
    output = model(model.tensor(prompt)[None], cache, aux_layer_ids=aux_layer_ids, logits_at=logits_at)

    if isinstance(kv_cache, PackedCacheView):
        kv_cache.packed_cache.add(kv_cache, cache)
    return output


def forward_sequences(
    model: ModelRunner, steps: Sequence[StepInput], aux_layer_ids: tuple[int, ...] = (), last_only: bool = False
) -> list[ModelOutput]:
    """Runs one decoding step for each sequence: in a single pass if they are packed, and otherwise in a pass each."""
    packed_sequences = [step.kv_cache for step in steps if isinstance(step.kv_cache, PackedCacheView)]
    if packed_sequences:
        packed_cache = packed_sequences[0].packed_cache
        return packed_cache.forward(model, packed_sequences, steps, aux_layer_ids, last_only)

    return [
        model.forward_step(tokens, cache, tree_mask, aux_layer_ids, last_only)
        for tokens, cache, tree_mask in steps
        if isinstance(cache, KVCache)
    ]

"""Several texts in one KV cache, read in one pass with no padding. A mask keeps them apart."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from specalign.target.cache import KVCache
from specalign.target.masks import additive_mask, chain_tree_mask
from specalign.target.runner import ALL_POSITIONS, ModelOutput, ModelRunner

_MAX_UNUSED = 0.25  # of the slots


class PoolLine:
    """One text's slots, in order. It rolls back as a `KVCache` does, and moves nothing."""

    def __init__(self, pool: "Pool") -> None:
        self.pool, self.slots = pool, list[int]()

    @property
    def length(self) -> int:
        return len(self.slots)

    def keep(self, prefix: int, path: Sequence[int] = ()) -> None:
        self.slots[prefix:] = [self.slots[prefix + offset] for offset in path]

    def clear(self) -> None:
        self.slots = []


Line = KVCache | PoolLine


class StepInput(NamedTuple):
    """What `ModelRunner.forward_step` takes for one text."""

    tokens: Tensor
    line: Line
    tree_mask: Tensor | None = None


class Pool:
    def __init__(self) -> None:
        self._cache, self._lines = KVCache(), list[PoolLine]()

    def add(self, line: PoolLine, source: KVCache) -> None:
        line.clear()
        self._compact()
        line.slots = list(range(self._cache.length, self._cache.length + source.length))
        self._lines.append(line)
        for index, layer in enumerate(source.layers):
            if layer.is_initialized:
                self._cache.layer(index).update(*(buffer[:, :, : layer.length] for buffer in layer.buffers))

    def read(
        self,
        model: ModelRunner,
        lines: Sequence[PoolLine],
        steps: Sequence[StepInput],
        aux_layer_ids: tuple[int, ...],
        last_only: bool,
    ) -> list[ModelOutput]:
        self._compact()
        start, counts = self._cache.length, [len(step.tokens) for step in steps]
        trees = [chain_tree_mask(step.tokens) if step.tree_mask is None else step.tree_mask for step in steps]
        positions = torch.cat([line.length + tree.sum(-1) - 1 for line, tree in zip(lines, trees, strict=True)])
        owners, places = torch.full((2, start), -1)
        for index, line in enumerate(lines):
            slots = torch.tensor(line.slots, dtype=torch.long)
            owners[slots], places[slots] = index, torch.arange(line.length)
        owners, places = (each.to(model.device, non_blocking=True) for each in (owners, places))
        readers = model.tensor([index for index, count in enumerate(counts) for _ in range(count)])
        visible = torch.cat([readers[:, None] == owners, torch.block_diag(*trees)], dim=1)
        mask = additive_mask(model.config, visible, positions, torch.cat([places, positions]), model.placement.dtype)

        ends = list(accumulate(counts))
        tokens, wanted = (
            torch.cat([step.tokens for step in steps]),
            model.tensor(ends) - 1 if last_only else ALL_POSITIONS,
        )
        output = model(
            tokens[None],
            self._cache,
            aux_layer_ids=aux_layer_ids,
            logits_at=wanted,
            positions=positions[None],
            mask=mask,
        )
        # A draft made of the first layers leaves the others behind.
        for layer in self._cache.filled_layers():
            layer.extend(start + ends[-1] - layer.length)
        passes = []
        for index, (line, count, end) in enumerate(zip(lines, counts, ends, strict=True)):
            line.slots += range(start + end - count, start + end)
            own = slice(end - count, end)
            logits = output.logits[:, slice(index, index + 1) if last_only else own]
            passes.append(
                ModelOutput(logits, {layer_id: states[:, own] for layer_id, states in output.hidden_states.items()})
            )
        return passes

    def _compact(self) -> None:
        self._lines = [line for line in self._lines if line.slots]
        if sum(line.length for line in self._lines) < (1 - _MAX_UNUSED) * self._cache.length:
            used = sorted(slot for line in self._lines for slot in line.slots)
            self._cache.keep(0, used)
            moved = {old: new for new, old in enumerate(used)}
            for line in self._lines:
                line.slots = [moved[slot] for slot in line.slots]


def prefill(
    model: ModelRunner, prompt: list[int], line: Line, aux_layer_ids: tuple[int, ...], logits_at: slice
) -> ModelOutput:
    """The line then holds this prompt, and nothing else."""
    cache = line if isinstance(line, KVCache) else KVCache()
    cache.clear()
    output = model(model.tensor(prompt)[None], cache, aux_layer_ids=aux_layer_ids, logits_at=logits_at)
    if isinstance(line, PoolLine):
        line.pool.add(line, cache)
    return output


def read_all(
    model: ModelRunner, steps: Sequence[StepInput], aux_layer_ids: tuple[int, ...] = (), last_only: bool = False
) -> list[ModelOutput]:
    """One pass for the lines of a pool, and otherwise one for each."""
    if pooled := [step.line for step in steps if isinstance(step.line, PoolLine)]:
        return pooled[0].pool.read(model, pooled, steps, aux_layer_ids, last_only)
    return [
        model.forward_step(tokens, line, tree_mask, aux_layer_ids, last_only)
        for tokens, line, tree_mask in steps
        if isinstance(line, KVCache)
    ]

"""A target too large for one device: each rank keeps a slice of every layer, and gathers a layer while it runs.

The embedding and the head stay whole, because drafters read them between passes.
"""

import copy
import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from specalign.distributed.process_group import ProcessGroup
from specalign.target.architecture import decoder_layers
from specalign.target.loading import Placement, load_weights, stored_dtype
from specalign.target.source import ModelSource

_IDLE = -1


class Shards:
    """Ranks say which layer they need before each gather, so they may run different numbers of passes."""

    def __init__(
        self, layers: nn.ModuleList, process_group: ProcessGroup, device: torch.device, cast: torch.dtype | None
    ) -> None:
        self._process_group, self._layers = process_group, layers
        self._shapes = [[(p.shape, p.dtype) for p in layer.parameters()] for layer in layers]
        self.slices: list[Tensor] = []
        for index, layer in enumerate(layers):
            # As bytes, since a model may keep a few weights in fp32. Each starts on a boundary that kernels like.
            parts = [parameter.data.flatten().view(torch.uint8) for parameter in layer.parameters()]
            whole = torch.cat([F.pad(part, (0, -len(part) % 64)) for part in parts])
            own = F.pad(whole, (0, -len(whole) % process_group.size)).chunk(process_group.size)[process_group.rank]
            self.slices.append(own.to(device, copy=True))
            self._release(index)
            layer.register_forward_pre_hook(functools.partial(self._fill, index, cast))
            layer.register_forward_hook(functools.partial(self._release, index), always_call=True)

    def serve(self) -> None:
        """Lends this rank's slices until every rank has finished its passes."""
        while any(wish != _IDLE for wish in self._exchange(_IDLE)):
            pass

    def _exchange(self, wanted: int) -> dict[int, Tensor | None]:
        wishes: dict[int, Tensor | None] = dict.fromkeys(sorted(set(self._process_group.gather(wanted))))
        for index in wishes:
            if index != _IDLE:
                whole = self.slices[index].new_empty((self._process_group.size, len(self.slices[index])))
                dist.all_gather(list(whole), self.slices[index])
                wishes[index] = whole.flatten()
        return wishes

    @torch.inference_mode(False)
    def _fill(self, index: int, cast: torch.dtype | None, *_: Any) -> None:
        whole, start = self._exchange(index)[index], 0
        assert whole is not None
        for parameter, (shape, dtype) in zip(self._layers[index].parameters(), self._shapes[index], strict=True):
            size = shape.numel() * dtype.itemsize
            parameter.data = whole[start : start + size].view(dtype).view(shape).to(cast or dtype)
            start += size + -size % 64

    @torch.inference_mode(False)
    def _release(self, index: int, *_: Any) -> None:
        for parameter in self._layers[index].parameters():
            parameter.data = parameter.new_empty(0, device=self.slices[index].device)


def load_sharded(source: ModelSource, placement: Placement, process_group: ProcessGroup) -> tuple[Any, Shards]:
    if not source.adapter:
        return _load(source, placement, process_group, stored_dtype(source))
    # Merging needs a private copy of the whole model, so the ranks of a host take turns.
    for turn in range(max(process_group.gather(process_group.local_size))):
        if turn == process_group.local_rank:
            loaded = _load(source, placement, process_group, placement.dtype)
        process_group.barrier()
    return loaded


def _load(
    source: ModelSource, placement: Placement, process_group: ProcessGroup, dtype: torch.dtype
) -> tuple[Any, Shards]:
    """In their stored dtype the weights are only mapped from their files, and the ranks of a host share those pages."""
    model = load_weights(source, torch.device("cpu"), dtype)
    cast = None if dtype == placement.dtype else placement.dtype
    shards = Shards(decoder_layers(model, source.name), process_group, placement.device, cast)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(placement.device, cast or parameter.dtype, copy=True)
    if cast:
        _recompute_buffers(model, source, cast)
    return model.to(placement.device), shards


def _recompute_buffers(model: Any, source: ModelSource, dtype: torch.dtype) -> None:
    """Constants such as Gemma's embedding scale were rounded to the stored dtype, and casting would not undo that."""
    with init_empty_weights(include_buffers=False):
        fresh = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), dtype=dtype, trust_remote_code=source.trust_remote_code
        )
    stored = model.state_dict().keys()
    for name, buffer in fresh.named_buffers():
        own = model.get_buffer(name)
        own.data = own.data.to(buffer.dtype) if name in stored else buffer

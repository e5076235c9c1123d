"""Shards a target that is too large for one device over the ranks.

Each rank keeps a slice of every decoder layer, and a layer is all-gathered only while it runs. The embedding and the
LM head stay whole on every rank, because drafters read them between passes.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor, nn

from specalign.distributed.process_group import ProcessGroup
from specalign.target.architecture import decoder_layers
from specalign.target.model_class import auto_class
from specalign.target.placement import Placement, stored_dtype
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights

# The layer index that a rank asks for once it has finished its passes.
_NO_LAYER = -1

# Each parameter starts at a multiple of this many bytes in a gathered layer, since kernels prefer aligned memory.
_ALIGNMENT = 64


@dataclass(frozen=True)
class _ParameterLayout:
    """Records how to read one parameter back from a layer's bytes."""

    shape: torch.Size
    dtype: torch.dtype


class Shards:
    """Holds this rank's slice of each layer, and hooks the layers so that they gather their weights to run.

    Before each all-gather, every rank says which layer it needs. So ranks may run different numbers of passes.
    """

    def __init__(
        self, layers: nn.ModuleList, process_group: ProcessGroup, device: torch.device, cast: torch.dtype | None
    ) -> None:
        """Takes the weights out of `layers`. They are cast to `cast` after each gather, unless that is None."""
        self._layers = layers
        self._process_group = process_group
        self._cast = cast
        self._layouts = [
            [_ParameterLayout(parameter.shape, parameter.dtype) for parameter in layer.parameters()] for layer in layers
        ]

        self.slices: list[Tensor] = []
        for index, layer in enumerate(layers):
            self.slices.append(self._slice_for_this_rank(layer).to(device, copy=True))
            self._release_weights(index)
            layer.register_forward_pre_hook(functools.partial(self._gather_weights, index))
            layer.register_forward_hook(functools.partial(self._release_weights, index), always_call=True)

    @property
    def gathered_bytes(self) -> int:
        """The most memory that gathered layers take, which is when every rank asks for a different one."""
        return max(local_slice.nbytes for local_slice in self.slices) * self._process_group.size**2

    def serve_other_ranks(self) -> None:
        """Takes part in the other ranks' all-gathers until every rank has finished its passes."""
        while self._gather_requested_layers(_NO_LAYER):
            pass

    def _slice_for_this_rank(self, layer: nn.Module) -> Tensor:
        """Lays the layer's parameters end to end, and returns this rank's equal share of the bytes."""
        # Bytes are used because the dtypes may differ: a 16-bit model may keep a few weights in float32.
        parts = [parameter.data.flatten().view(torch.uint8) for parameter in layer.parameters()]
        layer_bytes = torch.cat([_pad_to_multiple(part, _ALIGNMENT) for part in parts])

        num_ranks = self._process_group.size
        slices = _pad_to_multiple(layer_bytes, num_ranks).chunk(num_ranks)
        return slices[self._process_group.rank]

    def _gather_requested_layers(self, needed_index: int) -> dict[int, Tensor]:
        """Asks for one layer, and returns the bytes of every layer that some rank asked for, by index."""
        requested_indices = set(self._process_group.gather(needed_index)) - {_NO_LAYER}

        gathered = {}
        for index in sorted(requested_indices):
            local_slice = self.slices[index]
            all_slices = local_slice.new_empty((self._process_group.size, len(local_slice)))
            dist.all_gather(list(all_slices), local_slice)
            gathered[index] = all_slices.flatten()
        return gathered

    @torch.inference_mode(False)
    def _gather_weights(self, index: int, *_: Any) -> None:
        """Gives layer `index` its whole weights, just before it runs."""
        layer_bytes = self._gather_requested_layers(index)[index]

        start = 0
        for parameter, layout in zip(self._layers[index].parameters(), self._layouts[index], strict=True):
            num_bytes = layout.shape.numel() * layout.dtype.itemsize
            weight = layer_bytes[start : start + num_bytes].view(layout.dtype).view(layout.shape)
            parameter.data = weight.to(self._cast or layout.dtype)

            num_padding = -num_bytes % _ALIGNMENT
            start += num_bytes + num_padding

    @torch.inference_mode(False)
    def _release_weights(self, index: int, *_: Any) -> None:
        """Frees the whole weights of layer `index`, which leaves only this rank's slice."""
        for parameter in self._layers[index].parameters():
            parameter.data = parameter.new_empty(0, device=self.slices[index].device)


def _pad_to_multiple(values: Tensor, multiple: int) -> Tensor:
    return F.pad(values, (0, -len(values) % multiple))


def load_sharded(source: ModelSource, placement: Placement, process_group: ProcessGroup) -> tuple[Any, Shards]:
    """Returns the transformers model, and this rank's shards of its layers. Every rank must call this together."""
    if not source.adapter:
        # In their stored dtype the weights are only memory-mapped, so the ranks of a host share the same pages.
        return _load_and_shard(source, placement, process_group, load_dtype=stored_dtype(source))

    # Merging an adapter needs a private copy of the whole model, so the ranks of a host take turns.
    most_ranks_on_a_host = max(process_group.gather(process_group.local_size))
    for turn in range(most_ranks_on_a_host):
        if turn == process_group.local_rank:
            model, shards = _load_and_shard(source, placement, process_group, load_dtype=placement.dtype)
        process_group.barrier()
    return model, shards


def _load_and_shard(
    source: ModelSource, placement: Placement, process_group: ProcessGroup, load_dtype: torch.dtype
) -> tuple[Any, Shards]:
    """Loads the model on the CPU in `load_dtype`, and moves what this rank keeps of it to its device."""
    model = load_weights(source, torch.device("cpu"), load_dtype)
    cast = None if load_dtype == placement.dtype else placement.dtype
    shards = Shards(decoder_layers(model, source.name), process_group, placement.device, cast)

    # The decoder layers' parameters are empty now, so this copies only the embedding, the final norm and the LM head.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(placement.device, cast or parameter.dtype, copy=True)

    if cast:
        _recompute_buffers(model, source, cast)
    return model.to(placement.device), shards


def _recompute_buffers(model: Any, source: ModelSource, dtype: torch.dtype) -> None:
    """Gives the model the buffers that it would have if it had been loaded in `dtype`.

    Constants such as Gemma's embedding scale were rounded to the stored dtype, and a cast would not undo that.
    """
    with init_empty_weights(include_buffers=False):
        fresh_model = auto_class(source.config).from_config(
            copy.deepcopy(source.config), dtype=dtype, trust_remote_code=source.trust_remote_code
        )

    checkpoint_keys = model.state_dict().keys()
    for name, fresh_buffer in fresh_model.named_buffers():
        buffer = model.get_buffer(name)
        if name in checkpoint_keys:
            buffer.data = buffer.data.to(fresh_buffer.dtype)
        else:
            buffer.data = fresh_buffer

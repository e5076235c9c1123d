"""Works out a model's shapes and memory from its config, without loading its weights."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from specalign.target.adapters import adapter_vocab_size
from specalign.target.architecture import layer_sizes
from specalign.target.layer_kinds import LayerState, is_recurrent, layer_states
from specalign.target.model_class import auto_class
from specalign.target.quantisation import bytes_per_weight, is_dequantised
from specalign.target.source import ModelSource

# The share of a device's memory that a whole target may take. The KV cache, drafter and optimiser need the rest.
_MAX_UNSHARDED_SHARE = 0.6

_NUM_EXPERTS_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class WeightCounts:
    """Counts a model's parameters, by where they are."""

    total: int
    embedding: int
    head: int  # 0 if the LM head is tied to the embedding
    in_experts: int = 0  # routed ones, of which a token uses only a few

    @property
    def layers(self) -> int:
        """The number of parameters outside the embedding and the LM head."""
        return self.total - self.embedding - self.head


@dataclass(frozen=True)
class CacheSizes:
    """Gives the bytes that one sequence stores in plain decoding."""

    per_token: int  # keys and values
    recurrent: int  # whatever its length


def skeleton(source: ModelSource) -> Any:
    """Builds the transformers model on the meta device, so that it has modules and shapes but no weights."""
    config = copy.deepcopy(source.config)
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)


def head_shape(source: ModelSource) -> tuple[int, int]:
    """Returns the LM head's vocabulary size, with any tokens that an adapter adds, and the width of its input."""
    model = skeleton(source)
    vocab_size, width = model.get_output_embeddings().weight.shape
    if source.adapter and (source.adapter / "adapter_model.safetensors").exists():
        vocab_size = adapter_vocab_size(model, source, source.adapter)
    return vocab_size, width


def count_weights(source: ModelSource) -> WeightCounts:
    """Counts the model's parameters. The result is cached for each source and config."""
    return _count_weights(source, config_json=source.config.to_json_string())


@functools.cache
def _count_weights(source: ModelSource, config_json: str) -> WeightCounts:
    """`config_json` is only a cache key: two sources are equal if their paths are, even if the config has changed."""
    model = skeleton(source)
    embedding = model.get_input_embeddings().weight
    lm_head = model.get_output_embeddings().weight
    return WeightCounts(
        total=sum(parameter.numel() for parameter in model.parameters()),
        embedding=embedding.numel(),
        head=0 if lm_head is embedding else lm_head.numel(),
        in_experts=sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
    )


def active_weights(source: ModelSource, num_tokens: int = 1) -> float:
    """Counts the weights that a pass over this many tokens reads. Tokens are taken to choose random experts."""
    counts = count_weights(source)
    config = source.text_config
    num_experts = next(filter(None, (getattr(config, key, None) for key in _NUM_EXPERTS_KEYS)), 1)
    share_per_token = min(1, (getattr(config, "num_experts_per_tok", None) or 1) / num_experts)

    unused = counts.in_experts * (1 - share_per_token) ** num_tokens
    return counts.layers - unused + (counts.head or counts.embedding)


def weight_bytes(source: ModelSource, dtype: torch.dtype, loaded_on: torch.device | None = None) -> float:
    """Estimates the memory of the model's weights in `dtype`. Of a quantised model, only the layers are quantised.

    With `loaded_on`, it allows for transformers dequantising them on that device.
    """
    counts = count_weights(source)
    stays_quantised = source.is_quantised and not (loaded_on and is_dequantised(source, loaded_on))
    in_layers = counts.layers * (bytes_per_weight(source) if stays_quantised else dtype.itemsize)
    in_embedding_and_head = (counts.embedding + counts.head) * dtype.itemsize
    return in_layers + in_embedding_and_head


def should_shard(source: ModelSource, dtype: torch.dtype, memory: float) -> bool:
    """Returns whether the target is too large for a device of `memory` bytes. A quantised one is never sharded."""
    return not source.is_quantised and weight_bytes(source, dtype) > _MAX_UNSHARDED_SHARE * memory


def estimate_cache_sizes(source: ModelSource, dtype: torch.dtype) -> CacheSizes:
    """Works out keys and values from the config, and recurrent states from a pass on the meta device."""
    config = source.text_config
    num_elements = 0
    for index, state in enumerate(layer_states(config)):
        if state & (LayerState.KEYS | LayerState.OTHER):
            sizes = layer_sizes(config, config.hidden_size, index)
            num_elements += 2 * sizes["num_key_value_heads"] * sizes["head_dim"]

    recurrent = _recurrent_bytes(source, config.to_json_string()) if is_recurrent(config) else 0
    return CacheSizes(per_token=num_elements * dtype.itemsize, recurrent=recurrent)


@functools.cache
def _recurrent_bytes(source: ModelSource, config_json: str) -> int:
    """Counts the two states that plain decoding keeps of each recurrent layer, in fp32."""
    model = skeleton(source)
    model.set_experts_implementation("batched_mm")  # the others read the router's choices, which have no values here
    cache = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device="meta"), use_cache=True).cache

    num_bytes = 0
    for layer in cache.layers:
        for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            num_bytes += sum(state.numel() * torch.float32.itemsize for state in states.values() if state is not None)
    return 2 * num_bytes


def device_bytes(device: torch.device, num_local_ranks: int) -> int:
    """Returns the memory that one rank has: a whole GPU's, or an equal share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // num_local_ranks

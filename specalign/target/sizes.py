"""Works out a model's shapes and memory from its config, without loading its weights."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from specalign.target.adapters import adapter_vocab_size
from specalign.target.architecture import layer_sizes
from specalign.target.source import ModelSource

# Quantised weights are stored with their scales, which add about a tenth.
_QUANTISATION_OVERHEAD = 1.1

# The share of a device's memory that a whole target may take. The KV cache, drafter and optimiser need the rest.
_MAX_UNSHARDED_SHARE = 0.6


@dataclass(frozen=True)
class WeightCounts:
    """Counts a model's parameters, by where they are."""

    total: int
    embedding: int
    head: int  # 0 if the LM head is tied to the embedding

    @property
    def layers(self) -> int:
        """The number of parameters outside the embedding and the LM head."""
        return self.total - self.embedding - self.head


def skeleton(source: ModelSource) -> Any:
    """Builds the transformers model on the meta device, so that it has modules and shapes but no weights."""
    config = copy.deepcopy(source.config)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=source.trust_remote_code)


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
    )


def weight_bytes(source: ModelSource, dtype: torch.dtype) -> float:
    """Estimates the memory of the model's weights in `dtype`. Of a quantised model, only the layers are quantised."""
    counts = count_weights(source)
    in_layers = counts.layers * _bytes_per_layer_weight(source, dtype)
    in_embedding_and_head = (counts.embedding + counts.head) * dtype.itemsize
    return in_layers + in_embedding_and_head


def _bytes_per_layer_weight(source: ModelSource, dtype: torch.dtype) -> float:
    if not source.is_quantised:
        return dtype.itemsize

    quantisation = source.config.quantization_config
    num_bits = quantisation.get("bits")
    if not num_bits:
        is_four_bit = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
        num_bits = 4 if is_four_bit else 8
    return _QUANTISATION_OVERHEAD * num_bits / 8


def should_shard(source: ModelSource, dtype: torch.dtype, memory: float) -> bool:
    """Returns whether the target is too large for a device of `memory` bytes. A quantised one is never sharded."""
    return not source.is_quantised and weight_bytes(source, dtype) > _MAX_UNSHARDED_SHARE * memory


def cache_numbers(source: ModelSource) -> int:
    """Returns how many elements the KV cache holds for one token, over the keys and values of all layers."""
    config = source.text_config
    sizes = layer_sizes(config, config.hidden_size)
    return 2 * config.num_hidden_layers * sizes["num_key_value_heads"] * sizes["head_dim"]


def device_bytes(device: torch.device, num_local_ranks: int) -> int:
    """Returns the memory that one rank has: a whole GPU's, or an equal share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // num_local_ranks

"""How large a model is, from its config alone."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from specalign.target.architecture import layer_sizes
from specalign.target.loading import adapter_rows
from specalign.target.source import ModelSource


@dataclass(frozen=True)
class WeightCounts:
    total: int
    embedding: int
    head: int  # 0 when it is the embedding

    @property
    def layers(self) -> int:
        return self.total - self.embedding - self.head


def skeleton(source: ModelSource) -> Any:
    """The model's modules and shapes, with no weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), trust_remote_code=source.trust_remote_code
        )


def head_shape(source: ModelSource) -> tuple[int, int]:
    """The vocabulary's size, with an adapter's added tokens, and the width that the head reads."""
    model = skeleton(source)
    rows, width = model.get_output_embeddings().weight.shape
    if source.adapter and (source.adapter / "adapter_model.safetensors").exists():
        rows = adapter_rows(model, source, source.adapter)
    return rows, width


def count_weights(source: ModelSource) -> WeightCounts:
    return _count_weights(source, source.config.to_json_string())


@functools.cache
def _count_weights(source: ModelSource, _: str) -> WeightCounts:
    model = skeleton(source)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    total = sum(parameter.numel() for parameter in model.parameters())
    return WeightCounts(total, embedding.numel(), 0 if head is embedding else head.numel())


def layer_bytes(source: ModelSource, dtype: torch.dtype) -> float:
    """For each weight of a layer. A quantised one has some scales beside it."""
    if not source.is_quantised:
        return dtype.itemsize
    settings = source.config.quantization_config
    is_narrow = settings.get("load_in_4bit") or "4" in str(settings.get("quant_method"))
    return 1.1 * (settings.get("bits") or (4 if is_narrow else 8)) / 8


def weight_bytes(source: ModelSource, dtype: torch.dtype) -> float:
    counts = count_weights(source)
    return counts.layers * layer_bytes(source, dtype) + (counts.embedding + counts.head) * dtype.itemsize


def should_shard(source: ModelSource, dtype: torch.dtype, memory: float) -> bool:
    """The rest of a device is needed for the KV cache, the drafter and its optimiser."""
    return not source.is_quantised and weight_bytes(source, dtype) > 0.6 * memory


def cache_numbers(source: ModelSource) -> int:
    """Keys and values for each token."""
    config = source.text_config
    sizes = layer_sizes(config, config.hidden_size)
    return 2 * config.num_hidden_layers * sizes["num_key_value_heads"] * sizes["head_dim"]


def device_bytes(device: torch.device, num_local_ranks: int) -> int:
    """The memory that one rank has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // num_local_ranks

"""Writes a drafter as a GGUF file for llama.cpp. Other architectures and tokenizers need llama.cpp's converter."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.formats.gguf_vocabulary import add_vocabulary
from specalign.engines.support import Supported
from specalign.kernels.int8 import INT8_KEY
from specalign.target.architecture import layer_sizes, rotary_frequencies
from specalign.target.source import ModelSource

GGUF_PATH = "llamacpp/drafter.gguf"  # inside an export

_Q8_BLOCK_SIZE = 32  # weights that share one scale in the Q8_0 format

# llama.cpp's architecture for each `model_type` of transformers.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}

# A description of each `ModelSource.tokenizer_kind` that cannot be written.
_UNSUPPORTED_TOKENIZERS = {
    "sentencepiece": "a SentencePiece tokenizer",
    "other": "a tokenizer other than byte-level BPE",
}

# llama.cpp's name for each module.
_TENSOR_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "fc": "fc",
    "d2t": "d2t",
}


@dataclass(frozen=True)
class GgufArchitecture:
    """Describes one of llama.cpp's architectures, by what it reads beyond the keys and tensors of a decoder layer."""

    name: str
    interleaves_rope: bool  # it rotates neighbouring channels together, where transformers pairs a head's two halves
    tensor_names: dict[str, str] = field(default_factory=dict)  # llama.cpp's name for each further module
    keys: dict[str, Any] = field(default_factory=dict)  # further metadata, without the architecture's name as a prefix
    mask_token_id: int | None = None


def gguf_unsupported_reason(config: dict[str, Any], target: ModelSource) -> str | None:
    """Names what keeps `write_gguf` from writing this drafter, such as "yarn RoPE". Returns None if nothing does."""
    architecture = _ARCHITECTURES.get(config["model_type"])
    if architecture is None or config.get("hidden_act") != "silu":
        return f"a {config['model_type']} model"

    # Scaled RoPE is written as a factor for each frequency, which only llama.cpp's Llama layers read.
    rope_types = ("default", "linear", "llama3") if architecture == "llama" else ("default",)
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") not in rope_types or rope.get("partial_rotary_factor", 1) != 1:
        return f"{rope.get('rope_type')} RoPE"

    return _UNSUPPORTED_TOKENIZERS.get(target.tokenizer_kind)


def gguf_support(
    algorithm: str, config: dict[str, Any], target: ModelSource, note: str = "", options: str = ""
) -> Supported:
    """Says how llama.cpp runs the drafter: from the export's GGUF file, or from one that the user has to convert.

    `options` are the flags that llama.cpp's converter needs for this drafter, each followed by a space.
    """
    unsupported_reason = gguf_unsupported_reason(config, target)
    if unsupported_reason is None:
        return Supported(algorithm, GGUF_PATH, note=note)

    command = f"python convert_hf_to_gguf.py THIS_FOLDER {options}--outfile THIS_FOLDER.gguf"
    advice = f"specalign writes no GGUF for {unsupported_reason}. Make it in a clone of llama.cpp, with `{command}`."
    return Supported(algorithm, None, note=f"{note} {advice}".strip())


def write_gguf(
    path: Path,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    target: ModelSource,
    architecture: GgufArchitecture | None = None,
) -> None:
    """Writes tensors that have transformers' names as a GGUF file. The default architecture is a language model's."""
    import gguf

    if architecture is None:
        name = _ARCHITECTURES[config["model_type"]]
        architecture = GgufArchitecture(name, interleaves_rope=name == "llama")

    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture.name)
    sizes = layer_sizes(SimpleNamespace(**config), config["hidden_size"])

    _add_metadata(writer, config, sizes, architecture)
    add_vocabulary(writer, target, config["vocab_size"])
    if architecture.mask_token_id is not None:
        writer.add_mask_token_id(architecture.mask_token_id)

    converted = _convert_tensors(tensors, config, sizes["head_dim"], architecture)
    for name, tensor in converted.items():
        if architecture.interleaves_rope and re.search(r"\.attn_[qk]\.", name):
            tensor = _interleave_halves(tensor, sizes["head_dim"])
        _add_tensor(writer, name, tensor, is_int8=bool(config.get(INT8_KEY)))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_metadata(writer: Any, config: dict[str, Any], sizes: dict[str, int], architecture: GgufArchitecture) -> None:
    layer_keys = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": sizes["hidden_size"],
        "feed_forward_length": sizes["intermediate_size"],
        "attention.head_count": sizes["num_attention_heads"],
        "attention.head_count_kv": sizes["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "attention.key_length": sizes["head_dim"],
        "attention.value_length": sizes["head_dim"],
        "rope.dimension_count": sizes["head_dim"],
        "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
    }
    add_by_type: dict[type, Any] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in (layer_keys | architecture.keys).items():
        add = add_by_type[type(value)]
        add(f"{architecture.name}.{key}", value)


def _convert_tensors(
    tensors: dict[str, Tensor], config: dict[str, Any], head_dim: int, architecture: GgufArchitecture
) -> dict[str, Tensor]:
    """Returns the tensors under llama.cpp's names. Scaled RoPE adds one, with the divisor of each frequency."""
    module_names = _TENSOR_NAMES | architecture.tensor_names
    converted = {_gguf_name(name, module_names): tensor for name, tensor in tensors.items()}

    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        plain_rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        unscaled, _ = rotary_frequencies(plain_rope, head_dim, config["max_position_embeddings"])
        scaled, _ = rotary_frequencies(rope, head_dim, config["max_position_embeddings"])
        converted["rope_freqs.weight"] = unscaled / scaled
    return converted


def _gguf_name(name: str, module_names: dict[str, str]) -> str:
    """Translates a tensor's name, such as model.layers.0.mlp.up_proj.weight to blk.0.ffn_up.weight."""
    match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?", name)
    assert match is not None
    layer_index, module, suffix = match.groups(default="")

    prefix = f"blk.{layer_index}." if layer_index else ""
    return prefix + module_names[module] + suffix


def _interleave_halves(projection: Tensor, head_dim: int) -> Tensor:
    """Reorders each head's rows, so that the two channels that RoPE rotates together are neighbours."""
    halves = projection.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def _add_tensor(writer: Any, name: str, tensor: Tensor, is_int8: bool) -> None:
    """Adds a 16-bit matrix in its dtype, and any other weight in fp32. With `is_int8`, matrices become Q8_0."""
    import gguf

    if tensor.is_floating_point() and (tensor.ndim == 1 or tensor.dtype.itemsize != 2):
        tensor = tensor.float()

    if is_int8 and tensor.ndim == 2 and tensor.shape[1] % _Q8_BLOCK_SIZE == 0:
        q8 = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), q8), raw_dtype=q8)
    elif tensor.dtype == torch.bfloat16:
        # NumPy has no bfloat16, so the tensor is passed as bytes.
        raw_bytes = tensor.contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.contiguous().numpy())

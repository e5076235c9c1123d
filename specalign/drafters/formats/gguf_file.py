"""A drafter as llama.cpp reads it. Other architectures and tokenizers are left to llama.cpp's own converter."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specalign.engines.registry import Supported
from specalign.kernels.int8 import INT8_KEY
from specalign.target.architecture import layer_sizes, rotary_frequencies
from specalign.target.source import ModelSource

GGUF_PATH = "llamacpp/drafter.gguf"

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TOKENIZER_OBSTACLES = {"sentencepiece": "a SentencePiece tokenizer", "other": "a tokenizer other than byte-level BPE"}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "fc": "fc",
    "d2t": "d2t",
}


@dataclass(frozen=True)
class GgufArchitecture:
    """One of llama.cpp's architectures, and what it reads beyond the keys and tensors of a decoder layer."""

    name: str
    interleaves_rope: bool  # it rotates neighbouring channels together, where transformers pairs a head's two halves
    tensor_names: dict[str, str] = field(default_factory=dict)  # llama.cpp's, by ours
    keys: dict[str, Any] = field(default_factory=dict)
    mask_token_id: int | None = None


def _language_model_architecture(config: dict[str, Any]) -> GgufArchitecture:
    name = _ARCHITECTURES[config["model_type"]]
    return GgufArchitecture(name, interleaves_rope=name == "llama")


def gguf_unsupported_reason(config: dict[str, Any], target: ModelSource) -> str | None:
    """Why `write_gguf` cannot write this drafter."""
    architecture, rope = _ARCHITECTURES.get(config["model_type"]), config.get("rope_parameters") or {}
    if architecture is None or config.get("hidden_act") != "silu":
        return f"a {config['model_type']} model"
    # Only llama.cpp's Llama layers take a factor for each frequency.
    scalings = ("default", "linear", "llama3") if architecture == "llama" else ("default",)
    if rope.get("rope_type") not in scalings or rope.get("partial_rotary_factor", 1) != 1:
        return f"{rope.get('rope_type')} RoPE"
    return _TOKENIZER_OBSTACLES.get(target.tokenizer_kind)


def gguf_support(
    algorithm: str, config: dict[str, Any], target: ModelSource, note: str = "", options: str = ""
) -> Supported:
    """`options` are those that llama.cpp's converter would need for this drafter."""
    unsupported_reason = gguf_unsupported_reason(config, target)
    if unsupported_reason is None:
        return Supported(algorithm, GGUF_PATH, note=note)
    command = f"python convert_hf_to_gguf.py THIS_FOLDER {options}--outfile THIS_FOLDER.gguf"
    how = f"specalign writes no GGUF for {unsupported_reason}. Make it in a clone of llama.cpp, with `{command}`."
    return Supported(algorithm, None, note=f"{note} {how}".strip())


def write_gguf(
    path: Path,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    target: ModelSource,
    architecture: GgufArchitecture | None = None,
) -> None:
    """Tensors have transformers' names. Matrices keep their dtype unless they fit 8 bits, and vectors become fp32."""
    import gguf

    architecture = architecture or _language_model_architecture(config)
    path.parent.mkdir(exist_ok=True)
    writer, sizes = (
        gguf.GGUFWriter(path, architecture.name),
        layer_sizes(SimpleNamespace(**config), config["hidden_size"]),
    )
    head_dim, rope = sizes["head_dim"], config["rope_parameters"]
    keys = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": sizes["hidden_size"],
        "feed_forward_length": sizes["intermediate_size"],
        "attention.head_count": sizes["num_attention_heads"],
        "attention.head_count_kv": sizes["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], head_dim),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    adders: dict[type, Any] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in (keys | architecture.keys).items():
        adders[type(value)](f"{architecture.name}.{key}", value)
    _add_vocabulary(writer, target, config["vocab_size"])
    if architecture.mask_token_id is not None:
        writer.add_mask_token_id(architecture.mask_token_id)

    named = {_rename(name, _NAMES | architecture.tensor_names): tensor for name, tensor in tensors.items()}
    if rope["rope_type"] != "default":
        plain = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        unscaled, scaled = (rotary_frequencies(r, head_dim, keys["context_length"])[0] for r in (plain, rope))
        named["rope_freqs.weight"] = unscaled / scaled
    for name, tensor in named.items():
        if architecture.interleaves_rope and re.search(r"\.attn_[qk]\.", name):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if tensor.is_floating_point() and (tensor.ndim == 1 or tensor.dtype.itemsize != 2):
            tensor = tensor.float()
        if config.get(INT8_KEY) and tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        elif tensor.dtype == torch.bfloat16:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rename(name: str, names: dict[str, str]) -> str:
    parts = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?", name)
    assert parts is not None
    layer, module, kind = parts.groups("")
    return f"{layer and f'blk.{layer}.'}{names[module]}{kind}"


def _add_vocabulary(writer: Any, target: ModelSource, size: int) -> None:
    """llama.cpp compares it with the target's, token by token."""
    import gguf

    tokenizer, kinds = target.tokenizer, gguf.TokenType
    texts, added = {id_: text for text, id_ in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    types = dict.fromkeys(texts, kinds.NORMAL)
    types |= {id_: kinds.CONTROL if token.special else kinds.USER_DEFINED for id_, token in added.items()}
    texts |= {id_: token.content.replace("▁", " ") for id_, token in added.items() if _is_ordinary(token)}
    writer.add_tokenizer_model("gpt2")
    # A drafter is handed ids, so how text would be split plays no part.
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([types.get(id_, kinds.UNUSED) for id_ in range(size)])
    # It warns of templates for pairs of texts, which a drafter never sees.
    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
    gguf.SpecialVocab(target.tokenizer_folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _is_ordinary(token: Any) -> bool:
    """The converter respells only these added tokens, and takes any in <| |> for a control token."""
    return not token.special and not re.fullmatch(r"<[|｜].*[|｜]>", token.content)  # noqa: RUF001

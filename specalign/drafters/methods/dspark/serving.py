"""Says which engines run a block drafter as it was trained, and writes the layouts that they need."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.formats.gguf_file import GGUF_PATH, GgufArchitecture, gguf_support, write_gguf
from specalign.drafters.formats.portable import read_portable
from specalign.drafters.formats.speculators import with_absolute_ids, write_speculators
from specalign.drafters.methods.dspark.config import aux_layer_ids_of, dflash2_sizes, num_speculative_tokens, variant_of
from specalign.engines.aux_states import FOR_BLOCKS_IN_SGLANG
from specalign.engines.registry import SupportByEngine, require_aux_hidden_states_support
from specalign.engines.sglang import sglang_context_flags
from specalign.engines.support import Supported, Unsupported
from specalign.target.source import ModelSource

_GGUF_TENSOR_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_LLAMA_CPP_NOTE = "It needs llama.cpp b10467 or later."
_LLAMA_3_ROPE_NOTE = (
    "It needs llama.cpp of commit f5e6915c2 or later. Earlier builds may ignore the drafter's Llama 3 RoPE in silence, "
    "and need one that was trained with dspark.rope=plain."
)

# The config keys that the speculators layout takes unchanged.
_SPECULATORS_KEYS = (
    "block_size",
    "mask_token_id",
    "sample_from_anchor",
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)
_SPECULATORS_CLASSES = {"dspark": "DSparkSpeculator", "dflash": "DFlashSpeculator", "dflash2": "DFlash2DraftModel"}


def support_by_engine(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    """Returns how each engine runs the drafter with this config, or why it cannot."""
    variant = variant_of(config)
    method = variant.removesuffix("2")  # engines tell DFlash 2 from DFlash by its config
    sglang_flags = sglang_context_flags(config, target.text_config.to_dict())
    note = _LLAMA_3_ROPE_NOTE if config["rope_parameters"]["rope_type"] == "llama3" else _LLAMA_CPP_NOTE
    llama_cpp = gguf_support(f"draft-{method}", config, target, note=note, options="--target-model-dir TARGET ")

    # An engine that is asked for fewer tokens would run a shorter block than the drafter was trained on.
    block = num_speculative_tokens(config)
    support: SupportByEngine = {
        "vllm": Supported(method, block=block),
        "sglang": Supported(method.upper(), block=block, flags=sglang_flags),
        "llamacpp": replace(llama_cpp, block=block),
    }

    if variant == "dflash2":
        support["llamacpp"] = Unsupported("specalign writes no GGUF file for DFlash 2 (dspark.variant=dflash)")

    model_type = target.text_config.model_type
    if model_type == "gemma4_text" and variant == "dspark":
        reason = "it would scale Gemma's embedding for DSpark (dspark.variant=dflash)"
        support["sglang"] = Unsupported(reason, is_silent=True)
    if "draft_vocab_size" in config:
        support["sglang"] = Unsupported("it has no reduced vocabulary for block drafters (dspark.vocab_size=null)")

    # SGLang has a hook of its own for the hidden states of block drafters.
    for_sglang = FOR_BLOCKS_IN_SGLANG.narrow(support["sglang"], model_type)
    return require_aux_hidden_states_support(support, model_type) | {"sglang": for_sglang}


def write_engine_layouts(folder: Path, target: ModelSource) -> dict[str, str]:
    """Adds the speculators and GGUF layouts to an export. Returns a description of each, by path."""
    config, tensors = read_portable(folder)
    layouts = _write_speculators_layout(folder, config, tensors, target)

    llama_cpp = support_by_engine(config, target)["llamacpp"]
    if isinstance(llama_cpp, Supported) and llama_cpp.path:
        _write_gguf_layout(folder, config, tensors, target)
        layouts[GGUF_PATH] = "for llama.cpp"
    return layouts


def _write_speculators_layout(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], target: ModelSource
) -> dict[str, str]:
    variant = variant_of(config)
    speculators_keys = {key: config[key] for key in _SPECULATORS_KEYS if key in config}
    speculators_keys |= dflash2_sizes(config)
    speculators_keys |= {
        "architectures": [_SPECULATORS_CLASSES[variant]],
        "aux_hidden_state_layer_ids": list(aux_layer_ids_of(config)),
        "sliding_window_non_causal": True,  # if this is false, vLLM makes every layer causal
    }
    return write_speculators(folder, variant, config, speculators_keys, tensors, target, num_speculative_tokens(config))


def _write_gguf_layout(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], target: ModelSource) -> None:
    if variant_of(config) == "dspark":
        # llama.cpp requires a confidence head, though it reads it only under --spec-draft-p-min.
        zero_weight = torch.zeros(1, config["hidden_size"] + config["markov_rank"])
        tensors.setdefault("confidence_head.proj.weight", zero_weight)

    architecture = GgufArchitecture(
        "dflash",
        interleaves_rope=False,
        tensor_names=_GGUF_TENSOR_NAMES,
        keys={
            "target_layers": list(aux_layer_ids_of(config)),
            "block_size": config["block_size"],
            "sample_from_anchor": config["sample_from_anchor"],
        },
        mask_token_id=config["mask_token_id"],
    )
    write_gguf(folder / GGUF_PATH, config, with_absolute_ids(tensors), target, architecture)

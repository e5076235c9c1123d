"""Says which engines run an EAGLE drafter as it was trained, and writes the layouts that they need."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.drafters.common.layer_config import OWN_EMBEDDING_KEY, sliding_window_of
from specalign.drafters.formats.gguf_file import GGUF_PATH, GgufArchitecture, gguf_support, write_gguf
from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.formats.speculators import with_absolute_ids, write_speculators
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, NORM_FLAGS, is_eagle3
from specalign.engines.aux_states import SGLANG_WITHOUT_SHARED_HEAD
from specalign.engines.registry import SupportByEngine, require_aux_hidden_states_support
from specalign.engines.sglang import sglang_context_flags
from specalign.engines.support import Supported, Unsupported
from specalign.target.embeddings import read_embedding
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)

_SGLANG_PATH = "sglang"  # the folder inside an export that holds EAGLE-1 for SGLang
_GGUF_TENSOR_NAMES = {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"}
_LLAMA_CPP_NOTE = "EAGLE-3 needs llama.cpp b9606 or later."


def support_by_engine(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    """Returns how each engine runs the drafter with this config, or why it cannot."""
    support = _eagle3_support(config, target) if is_eagle3(config) else _eagle1_support(config, target)

    # Release 6742450 trained such drafters.
    if config["model_type"] == "llama" and config.get("hidden_size", 0) % config.get("num_attention_heads", 1):
        unreadable = Unsupported("it cannot read a config whose heads do not divide its width; train the drafter again")
        support |= {"vllm": unreadable, "sglang": unreadable}
    return support


def _eagle3_support(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    sglang_flags = sglang_context_flags(config, target.text_config.to_dict())
    if sliding_window := sliding_window_of(config):
        sglang_flags += ("--speculative-draft-window-size", str(sliding_window))

    support: SupportByEngine = {
        "vllm": Supported("eagle3"),
        "sglang": Supported("EAGLE3", drafts_trees=True, flags=sglang_flags),
    }
    if unsupported := _sglang_unsupported(config) or _sglang_layers_unsupported(config, target):
        support["sglang"] = unsupported

    if unsupported := _llama_cpp_unsupported(config):
        support["llamacpp"] = unsupported
    else:
        support["llamacpp"] = gguf_support(
            "draft-eagle3", config, target, note=_LLAMA_CPP_NOTE, options="--target-model-dir TARGET "
        )
    return require_aux_hidden_states_support(support, target.text_config.model_type)


def _eagle1_support(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    sglang_flags = sglang_context_flags(config, target.text_config.to_dict())
    support: SupportByEngine = {
        "vllm": Supported("eagle"),
        "sglang": Supported("EAGLE", path=_SGLANG_PATH, drafts_trees=True, flags=sglang_flags),
        "llamacpp": Unsupported("it has EAGLE-3 only (eagle.variant=eagle3)"),
    }
    if config.get("bias"):
        support["vllm"] = Unsupported.would_ignore("the bias of fc")

    model_type = target.text_config.model_type
    if model_type in SGLANG_WITHOUT_SHARED_HEAD:
        support["sglang"] = Unsupported(f"it runs no EAGLE with a {model_type} target")
    elif unsupported := _sglang_unsupported(config):
        support["sglang"] = unsupported
    return support


def _sglang_unsupported(config: dict[str, Any]) -> Unsupported | None:
    if len(config.get(AUX_LAYER_IDS_KEY, ())) == 1 and _has_target_hidden_size(config):
        return Unsupported("it would skip fc for a drafter that reads a single layer (eagle.layers)")

    ignored = []
    if config.get("norm_before_residual"):
        ignored.append("norm_before_residual")
    if config.get(OWN_EMBEDDING_KEY) and _has_target_hidden_size(config):
        ignored.append("the drafter's own embedding")  # SGLang replaces it with the target's
    if config["model_type"] == "qwen3":
        ignored.append("the q and k norms")
    return _unsupported_if_any(ignored)


def _sglang_layers_unsupported(config: dict[str, Any], target: ModelSource) -> Unsupported | None:
    # SGLang's DeepSeek models read the ids as layer outputs only if the first of them is 1, which is our 2.
    if target.text_config.model_type.startswith("deepseek") and config[AUX_LAYER_IDS_KEY][0] != 2:
        reason = "it would read other layers of a DeepSeek target, unless eagle.layers starts with 2"
        return Unsupported(reason, is_silent=True)
    return None


def _llama_cpp_unsupported(config: dict[str, Any]) -> Unsupported | None:
    aux_layer_ids = list(config[AUX_LAYER_IDS_KEY])
    if len(aux_layer_ids) != 3:
        return Unsupported(f"it reads exactly three of the target's layers, not {aux_layer_ids} (eagle.layers)")

    ignored = [flag for flag in ("fc_norm", "norm_output") if config.get(flag)]
    if sliding_window_of(config):
        ignored.append("the sliding window")
    if config["model_type"] == "qwen3":
        ignored.append("the q and k norms")
    return _unsupported_if_any(ignored)


def _unsupported_if_any(ignored: list[str]) -> Unsupported | None:
    """Rules out an engine that would load the drafter and silently ignore these parts of it."""
    if not ignored:
        return None
    return Unsupported.would_ignore(" and ".join(ignored))


def _has_target_hidden_size(config: dict[str, Any]) -> bool:
    return config.get("target_hidden_size") in (None, config.get("hidden_size"))


def write_engine_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    """Adds the SGLang, speculators and GGUF layouts that apply to an export. Returns a description of each, by path."""
    config, tensors = read_portable(folder)
    supports = support_by_engine(config, target).values()
    needed_paths = {support.path for support in supports if isinstance(support, Supported)}
    layouts = {}

    if _SGLANG_PATH in needed_paths:
        write_portable(folder / _SGLANG_PATH, config | {"architectures": ["LlamaForCausalLMEagle"]}, tensors)
        layouts[_SGLANG_PATH] = "for SGLang, which knows EAGLE-1 by another name"

    # The other two layouts number EAGLE-3's layer, as a language model's are numbered.
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    if is_eagle3(config):
        layouts |= _write_speculators_layout(folder, config, tensors, target, draft_length)
    if GGUF_PATH in needed_paths:
        _write_gguf_layout(folder, config, tensors, target)
        layouts[GGUF_PATH] = "for llama.cpp"
    return layouts


def _write_speculators_layout(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], target: ModelSource, draft_length: int
) -> dict[str, str]:
    # Without a stored embedding, the library drafts from uninitialised memory and reports nothing missing.
    embedding = read_embedding(target) if _has_target_hidden_size(config) else None
    if embedding is None:
        log.info("No speculators layout: it needs a whole target of the drafter's width, with an embed_tokens tensor.")
        return {}
    tensors = {"embed_tokens.weight": embedding} | tensors

    speculators_keys = {
        "architectures": ["Eagle3DraftModel"],
        "target_hidden_size": config["target_hidden_size"],
        AUX_LAYER_IDS_KEY: config[AUX_LAYER_IDS_KEY],
    }
    for flag in NORM_FLAGS:
        speculators_keys[flag] = bool(config.get(flag))
    return write_speculators(folder, "eagle3", config, speculators_keys, tensors, target, draft_length)


def _write_gguf_layout(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], target: ModelSource) -> None:
    architecture = GgufArchitecture(
        "eagle3",
        interleaves_rope=True,
        tensor_names=_GGUF_TENSOR_NAMES,
        keys={
            "target_layers": config[AUX_LAYER_IDS_KEY],
            "target_hidden_size": config["target_hidden_size"],
            "norm_before_residual": bool(config.get("norm_before_residual")),
            "norm_before_fc": bool(config.get("norm_before_fc")),
        },
    )
    write_gguf(folder / GGUF_PATH, config, with_absolute_ids(tensors), target, architecture)

"""Which engines run an EAGLE drafter as it was trained, and the layouts that they need."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from specalign.drafters.common.layer_config import OWN_EMBEDDING, choose_rope, window
from specalign.drafters.formats.gguf_file import GGUF_PATH, GgufArchitecture, gguf_support, write_gguf
from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.formats.speculators import with_absolute_ids, write_speculators
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, NORMS, choose_aux_layer_ids, chosen_norms
from specalign.drafters.methods.eagle.settings import Settings
from specalign.engines.registry import (
    ENGINES,
    SupportByEngine,
    Supported,
    Unsupported,
    require_aux_hidden_states_support,
    sglang_context_flags,
)
from specalign.target.loading import read_embedding
from specalign.target.source import ModelSource

log = logging.getLogger(__name__)

_GGUF_NAMES = {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"}
_LLAMA_CPP_NOTE = "EAGLE-3 needs llama.cpp b9606 or later."


def outline(settings: Settings, target: ModelSource) -> dict[str, Any]:
    config = {
        "model_type": "llama",
        "hidden_act": "silu",
        "rope_parameters": choose_rope("eagle", settings.rope, target.text_config),
    } | chosen_norms(settings)
    return config | (
        {AUX_LAYER_IDS_KEY: choose_aux_layer_ids(settings, target.text_config)} if settings.variant == "eagle3" else {}
    )


def routes(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    flags, family = sglang_context_flags(config, target.text_config.to_dict()), target.text_config.model_type
    if AUX_LAYER_IDS_KEY in config:
        flags += ("--speculative-draft-window-size", str(window(config))) if window(config) else ()
        found: SupportByEngine = {
            "vllm": Supported("eagle3"),
            "sglang": _sglang_unsupported(config) or Supported("EAGLE3", drafts_trees=True, flags=flags),
            "llamacpp": _llama_cpp_unsupported(config)
            or gguf_support("draft-eagle3", config, target, _LLAMA_CPP_NOTE, "--target-model-dir TARGET "),
        }
        return require_aux_hidden_states_support(found, family)
    # The same models of SGLang's keep their embedding and head to themselves.
    is_closed = None
    if family in ENGINES["sglang"].targets_without_aux_states:
        is_closed = Unsupported(f"it runs no EAGLE with a {family} target")
    return {
        "vllm": Unsupported.would_ignore("the bias of fc") if config.get("bias") else Supported("eagle"),
        "sglang": is_closed
        or _sglang_unsupported(config)
        or Supported("EAGLE", "sglang", drafts_trees=True, flags=flags),
        "llamacpp": Unsupported("it has EAGLE-3 only (eagle.variant=eagle3)"),
    }


def _would_ignore(features: dict[str, object]) -> Unsupported | None:
    present = [name for name, value in features.items() if value]
    return Unsupported.would_ignore(" and ".join(present)) if present else None


def _sglang_unsupported(config: dict[str, Any]) -> Unsupported | None:
    if len(config.get(AUX_LAYER_IDS_KEY, ())) == 1 and _has_target_width(config):
        return Unsupported("it would skip fc for a drafter that reads a single layer (eagle.layers)")
    is_replaced = config.get(OWN_EMBEDDING) and _has_target_width(config)
    features = {"the drafter's own embedding": is_replaced, "the q and k norms": config["model_type"] == "qwen3"}
    return _would_ignore({"norm_before_residual": config.get("norm_before_residual"), **features})


def _llama_cpp_unsupported(config: dict[str, Any]) -> Unsupported | None:
    if len(config[AUX_LAYER_IDS_KEY]) != 3:
        return Unsupported(
            f"it reads exactly three of the target's layers, not {list(config[AUX_LAYER_IDS_KEY])} (eagle.layers)"
        )
    features = {"the sliding window": window(config), "the q and k norms": config["model_type"] == "qwen3"}
    return _would_ignore({key: config.get(key) for key in ("fc_norm", "norm_output")} | features)


def _has_target_width(config: dict[str, Any]) -> bool:
    return config.get("target_hidden_size") in (None, config.get("hidden_size"))


def write_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    config, tensors = read_portable(folder)
    paths, layouts = {route.path for route in routes(config, target).values() if isinstance(route, Supported)}, {}
    if "sglang" in paths:
        write_portable(folder / "sglang", config | {"architectures": ["LlamaForCausalLMEagle"]}, tensors)
        layouts["sglang"] = "for SGLang, which knows EAGLE-1 by another name"
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    if AUX_LAYER_IDS_KEY in config:
        layouts |= _write_speculators(folder, config, tensors, target, draft_length)
    if GGUF_PATH in paths:
        keys = {"target_layers": config[AUX_LAYER_IDS_KEY], "target_hidden_size": config["target_hidden_size"]}
        keys |= {key: bool(config.get(key)) for key in ("norm_before_residual", "norm_before_fc")}
        architecture = GgufArchitecture("eagle3", interleaves_rope=True, tensor_names=_GGUF_NAMES, keys=keys)
        write_gguf(folder / GGUF_PATH, config, with_absolute_ids(tensors), target, architecture)
        layouts[GGUF_PATH] = "for llama.cpp"
    return layouts


def _write_speculators(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], target: ModelSource, draft_length: int
) -> dict[str, str]:
    embedding = read_embedding(target) if _has_target_width(config) else None
    if embedding is None:
        log.info("No speculators layout: it needs a whole target of the drafter's width, with an embed_tokens tensor.")
        return {}
    # Without a stored embedding, the library drafts from uninitialised memory and reports nothing missing.
    whole = {"embed_tokens.weight": embedding} | tensors
    keys = {"architectures": ["Eagle3DraftModel"]} | {
        key: config[key] for key in ("target_hidden_size", AUX_LAYER_IDS_KEY)
    }
    keys |= {key: bool(config.get(key)) for key in NORMS}
    return write_speculators(folder, "eagle3", config, keys, whole, target, draft_length)

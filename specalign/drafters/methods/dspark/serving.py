"""Which engines run a block drafter as it was trained, and the layouts that they need."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from specalign.drafters.common.layer_config import choose_rope
from specalign.drafters.formats.gguf_file import GGUF_PATH, GgufArchitecture, gguf_support, write_gguf
from specalign.drafters.formats.portable import read_portable
from specalign.drafters.formats.speculators import with_absolute_ids, write_speculators
from specalign.drafters.methods.dspark.config import aux_layer_ids_of, chosen_keys, num_drafts
from specalign.drafters.methods.dspark.settings import Settings
from specalign.engines.registry import (
    SupportByEngine,
    Supported,
    Unsupported,
    require_aux_hidden_states_support,
    sglang_context_flags,
)
from specalign.target.source import ModelSource

_GGUF_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_LLAMA_CPP_NOTE = "It needs llama.cpp b10467 or later."
_IN_SPECULATORS = (
    *("block_size", "mask_token_id", "sample_from_anchor"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
)


def outline(settings: Settings, target: ModelSource) -> dict[str, Any]:
    config, size = target.text_config, settings.vocab_size or target.text_config.vocab_size
    layer = {"hidden_act": "silu", "rope_parameters": choose_rope("dspark", settings.rope, config)}
    return layer | chosen_keys(settings, config, 0) | ({"draft_vocab_size": size} if size < config.vocab_size else {})


def _kind(config: dict[str, Any]) -> str:
    return "dspark" if config.get("markov_rank") else "dflash"


def routes(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    kind, rope = _kind(config), config["rope_parameters"]["rope_type"]
    found: SupportByEngine = {
        "vllm": Supported(kind),
        "sglang": Supported(kind.upper(), flags=sglang_context_flags(config, target.text_config.to_dict())),
        "llamacpp": gguf_support(f"draft-{kind}", config, target, _LLAMA_CPP_NOTE, "--target-model-dir TARGET "),
    }
    if "draft_vocab_size" in config:
        found["sglang"] = Unsupported("it has no reduced vocabulary for block drafters (dspark.vocab_size=null)")
    if rope == "llama3":
        found["llamacpp"] = Unsupported.would_ignore("the drafter's Llama 3 RoPE (dspark.rope=plain)")
    blocks: SupportByEngine = {
        k: r if isinstance(r, Unsupported) else replace(r, block=num_drafts(config)) for k, r in found.items()
    }
    return require_aux_hidden_states_support(blocks, target.text_config.model_type)


def write_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    config, tensors = read_portable(folder)
    kind = _kind(config)
    keys = {key: config[key] for key in _IN_SPECULATORS if key in config}
    keys |= {"architectures": ["DSparkSpeculator" if kind == "dspark" else "DFlashSpeculator"]}
    # vLLM reads false here as making every layer causal.
    keys |= {"aux_hidden_state_layer_ids": list(aux_layer_ids_of(config)), "sliding_window_non_causal": True}
    layouts = write_speculators(folder, kind, config, keys, tensors, target, num_drafts(config))
    route = routes(config, target)["llamacpp"]
    if isinstance(route, Supported) and route.path:
        if kind == "dspark":
            # llama.cpp demands the head, and reads it only under --spec-draft-p-min.
            blank = torch.zeros(1, config["hidden_size"] + config["markov_rank"])
            tensors.setdefault("confidence_head.proj.weight", blank)
        keys = {"target_layers": list(aux_layer_ids_of(config))} | {
            k: config[k] for k in ("block_size", "sample_from_anchor")
        }
        architecture = GgufArchitecture(
            "dflash", interleaves_rope=False, tensor_names=_GGUF_NAMES, keys=keys, mask_token_id=config["mask_token_id"]
        )
        write_gguf(folder / GGUF_PATH, config, with_absolute_ids(tensors), target, architecture)
        layouts[GGUF_PATH] = "for llama.cpp"
    return layouts

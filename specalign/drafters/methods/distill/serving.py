"""The portable export is an ordinary model, which all but llama.cpp read as it is."""

from pathlib import Path
from typing import Any

from specalign.drafters.formats.gguf_file import GGUF_PATH, gguf_support, gguf_unsupported_reason, write_gguf
from specalign.drafters.formats.manifest import ADAPTER
from specalign.drafters.formats.published import read_tensors
from specalign.drafters.methods.distill.settings import Settings
from specalign.engines.registry import SupportByEngine, Supported, Unsupported, sglang_context_flags
from specalign.kernels.int8 import INT8_KEY
from specalign.target.architecture import context_length
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json

_MAX_LLAMA_CPP_PADDING = 128


def outline(settings: Settings, target: ModelSource) -> dict[str, Any]:
    return {}


def routes(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    """`config` is empty until the adapter is merged. An untrained draft has its own, with no padding to the target."""
    size, context = head_shape(target)[0], context_length(target.text_config)
    padding, reach = abs(config.get("vocab_size", size) - size), config.get("max_position_embeddings", context)
    mismatch = Unsupported(f"the draft's vocabulary differs from the target's in size, by {padding}")
    flags = sglang_context_flags(config, target.text_config.to_dict())
    note = f"The draft's context is {reach} tokens, and the target's {context}." if reach < context else ""
    llama_cpp = gguf_support("draft-simple", config, target, note) if config else Supported("draft-simple")
    unfit = mismatch if padding else None
    if not padding and config.get(INT8_KEY):
        unfit = Unsupported("it would run this 8-bit draft in 16 bits")
    return {
        "vllm": unfit or Supported("draft_model", note=note),
        "sglang": unfit or Supported("STANDALONE", flags=flags, note=note),
        "llamacpp": mismatch if padding > _MAX_LLAMA_CPP_PADDING else llama_cpp,
        "transformers": Supported("assisted", note=note),
    }


def write_layouts(folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
    config, layouts = read_json(folder / "config.json"), {ADAPTER: "the PEFT adapter alone"}
    if gguf_unsupported_reason(config, target):
        return layouts
    write_gguf(folder / GGUF_PATH, config, read_tensors(folder), target)
    return layouts | {GGUF_PATH: "for llama.cpp"}

"""Says which engines run a draft model. The export is an ordinary model, so only llama.cpp needs another layout."""

from pathlib import Path
from typing import Any

from specalign.drafters.formats.gguf_file import GGUF_PATH, gguf_support, gguf_unsupported_reason, write_gguf
from specalign.drafters.formats.manifest import ADAPTER
from specalign.drafters.formats.published import read_tensors
from specalign.engines.registry import SupportByEngine
from specalign.engines.sglang import sglang_context_flags
from specalign.engines.support import Supported, Unsupported
from specalign.kernels.int8 import INT8_KEY
from specalign.target.architecture import context_length
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json

# llama.cpp lets the two models' vocabulary sizes differ by this much. vLLM and SGLang need them equal.
_LLAMA_CPP_MAX_VOCAB_DIFFERENCE = 128


def support_by_engine(config: dict[str, Any], target: ModelSource) -> SupportByEngine:
    """Returns how each engine runs the draft model with this config, or why it cannot.

    `config` is empty until the adapter is merged. An untrained draft model has its original config, in which the
    vocabulary has not been resized to the target's.
    """
    note = _context_length_note(config, target)
    sglang_flags = sglang_context_flags(config, target.text_config.to_dict())
    support: SupportByEngine = {
        "vllm": Supported("draft_model", note=f"{note} vLLM lowers the server's to the draft's." if note else ""),
        "sglang": Supported("STANDALONE", flags=sglang_flags, note=note),
        "llamacpp": gguf_support("draft-simple", config, target, note) if config else Supported("draft-simple"),
        "transformers": Supported("assisted", note=note),
    }

    target_vocab_size, _ = head_shape(target)
    vocab_difference = abs(config.get("vocab_size", target_vocab_size) - target_vocab_size)
    if vocab_difference > 0:
        unsupported = Unsupported(f"the draft's vocabulary differs from the target's in size, by {vocab_difference}")
        support["vllm"] = unsupported
        support["sglang"] = unsupported
        if vocab_difference > _LLAMA_CPP_MAX_VOCAB_DIFFERENCE:
            support["llamacpp"] = unsupported
    elif config.get(INT8_KEY):
        unsupported = Unsupported("it would run this 8-bit draft in 16 bits")
        support["vllm"] = unsupported
        support["sglang"] = unsupported
    return support


def _context_length_note(config: dict[str, Any], target: ModelSource) -> str:
    """Returns a note for the user if the draft model's context is shorter than the target's."""
    target_length = context_length(target.text_config)
    draft_length = config.get("max_position_embeddings", target_length)
    if draft_length >= target_length:
        return ""
    return f"The draft's context is {draft_length} tokens, and the target's {target_length}."


def write_engine_layouts(folder: Path, target: ModelSource) -> dict[str, str]:
    """Adds a GGUF file to an export, if it can. Returns a description of that and of the adapter, by path."""
    layouts = {ADAPTER: "the PEFT adapter alone"}

    config = read_json(folder / "config.json")
    if not gguf_unsupported_reason(config, target):
        write_gguf(folder / GGUF_PATH, config, read_tensors(folder), target)
        layouts[GGUF_PATH] = "for llama.cpp"
    return layouts

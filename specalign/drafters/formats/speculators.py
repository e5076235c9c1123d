"""The parts of the speculators and GGUF layouts that EAGLE-3 and DSpark share."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.formats.portable import write_portable
from specalign.drafters.formats.published_layers import NESTED
from specalign.target.source import ModelSource

_OF_THE_LAYERS = (
    *("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_hidden_layers", "hidden_act", "rms_norm_eps", "vocab_size", "tie_word_embeddings", "dtype"),
    *("max_position_embeddings", "rope_parameters", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "use_sliding_window"),
)


def write_speculators(
    folder: Path,
    kind: str,
    config: dict[str, Any],
    own_keys: dict[str, Any],
    tensors: dict[str, Tensor],
    target: ModelSource,
    draft_length: int,
) -> dict[str, str]:
    """State every flag in `own_keys`, because vLLM and the library differ in their defaults."""
    nested = {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
            "verifier": {"name_or_path": target.name, "architectures": target.config.architectures or []},
        },
        NESTED: {key: config[key] for key in _OF_THE_LAYERS if key in config},
        "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
        "dtype": config["dtype"],
    }
    write_portable(folder / "speculators", nested | own_keys, tensors)
    return {"speculators": "the format of the `speculators` library, which vLLM reads too"}


def with_absolute_ids(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A GGUF's d2t holds ids, not offsets, and has no mask beside it."""
    ids = {"d2t": tensors["d2t"] + torch.arange(len(tensors["d2t"]))} if "d2t" in tensors else {}
    return {name: tensor for name, tensor in tensors.items() if name != "t2d"} | ids

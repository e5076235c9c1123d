"""Writes the parts of the speculators and GGUF layouts that EAGLE-3 and DSpark share."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.formats.portable import write_portable
from specalign.drafters.formats.published_layers import LAYER_CONFIG_KEY
from specalign.target.source import ModelSource

_FOLDER = "speculators"  # inside an export

# The keys of a drafter's config that the speculators format nests under `LAYER_CONFIG_KEY`.
_LAYER_KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_hidden_layers",
    "hidden_act",
    "rms_norm_eps",
    "vocab_size",
    "tie_word_embeddings",
    "dtype",
    "max_position_embeddings",
    "rope_parameters",
    "rope_theta",
    "rope_scaling",
    "layer_types",
    "sliding_window",
    "use_sliding_window",
    "num_aux_hidden_states",  # vLLM reads it only here, and otherwise assumes three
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
    """Adds the speculators layout to the export in `folder`, and returns its entry for `Method.write_layouts`.

    `kind` is the library's name for the algorithm, and `own_keys` are that algorithm's config keys. They must state
    every flag, because vLLM and the library have different defaults.
    """
    common_keys = {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
            "verifier": {"name_or_path": target.name, "architectures": target.config.architectures or []},
        },
        LAYER_CONFIG_KEY: {key: config[key] for key in _LAYER_KEYS if key in config},
        "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
        "dtype": config["dtype"],
    }
    write_portable(folder / _FOLDER, common_keys | own_keys, tensors)
    return {_FOLDER: "the format of the `speculators` library, which vLLM reads too"}


def with_absolute_ids(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts the vocabulary map for a GGUF file, in which `d2t` holds ids and not offsets, and there is no `t2d`."""
    converted = {name: tensor for name, tensor in tensors.items() if name != "t2d"}
    if "d2t" in tensors:
        converted["d2t"] = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
    return converted

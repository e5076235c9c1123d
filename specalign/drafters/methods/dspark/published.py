"""Converts the block drafters that DeepSpec, DFlash's own code, SpecForge and speculators save."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.drafters.common.layer_config import sliding_window_of
from specalign.drafters.formats.portable import PortableWeights
from specalign.drafters.formats.published_layers import (
    LAYER_CONFIG_KEY,
    is_copy,
    normalise_vocabulary_map,
    read_layers,
    valid_aux_layer_ids,
)
from specalign.drafters.methods.dspark.config import as_dflash2, aux_layer_ids_of, block_keys
from specalign.drafters.methods.dspark.settings import DFLASH2_KEYS
from specalign.target.head import TargetHead

log = logging.getLogger(__name__)

_CONFIDENCE_WEIGHT = "confidence_head.proj.weight"
_ZERO_MARKOV_RANK = 64  # the rank of the Markov head that `_add_zero_markov_head` makes


def convert_published(folder: Path, published: dict[str, Any], target: TargetHead) -> PortableWeights:
    """Converts a drafter with the config `published` to our config and tensor names."""
    layer_config = published.get(LAYER_CONFIG_KEY, published)
    # DFlash's own code nests some of its keys.
    block_config = published | (published.get("dflash_config") or {})
    unsupported = _unsupported_parts(layer_config, block_config)
    dflash2_sizes = {key: block_config[key] for key in DFLASH2_KEYS if block_config.get(key)}
    if dflash2_sizes:
        unsupported |= _unsupported_parts_of_dflash2(published, layer_config, dflash2_sizes)
    config, tensors = read_layers(folder, layer_config, target, unsupported)

    vocab_size = config["vocab_size"]
    draft_vocab_size = block_config.get("draft_vocab_size") or vocab_size
    normalise_vocabulary_map(tensors, draft_vocab_size, vocab_size)
    _drop_copy_of_target_weight(folder, tensors, "embed_tokens.weight", target.embedding_weight)
    if draft_vocab_size == vocab_size:
        _drop_copy_of_target_weight(folder, tensors, "lm_head.weight", target.lm_head_weight)
    else:
        config["draft_vocab_size"] = draft_vocab_size

    markov_rank = block_config.get("markov_rank") or 0
    has_confidence_head = _CONFIDENCE_WEIGHT in tensors
    sample_from_anchor = block_config.get("sample_from_anchor", _samples_from_anchor_by_default(published))
    if not markov_rank and (sample_from_anchor or has_confidence_head):
        # This is DeepSpec's DFlash. Engines would run it one position off, so it becomes an equivalent DSpark.
        markov_rank = _ZERO_MARKOV_RANK
        _add_zero_markov_head(tensors, vocab_size, draft_vocab_size)
    if has_confidence_head:
        _pad_confidence_head(tensors, input_size=config["hidden_size"] + markov_rank)

    stated_layer_ids = block_config.get("aux_hidden_state_layer_ids") or list(aux_layer_ids_of(block_config))
    aux_layer_ids = valid_aux_layer_ids(folder, [stated_layer_ids], target)[0]
    config |= block_keys(
        num_layers=layer_config["num_hidden_layers"],
        aux_layer_ids=aux_layer_ids,
        block_size=block_config["block_size"],
        mask_token_id=block_config["mask_token_id"],
        markov_rank=markov_rank,
        sample_from_anchor=sample_from_anchor,
    )
    if markov_rank:
        config["enable_confidence_head"] = has_confidence_head
    if dflash2_sizes:
        config = as_dflash2(config, dflash2_sizes)
    return config, tensors


def _unsupported_parts(layer_config: dict[str, Any], block_config: dict[str, Any]) -> dict[str, object]:
    """Describes each thing that `DSpark` cannot run, with whether this drafter has it, for `read_layers` to report."""
    model_type = layer_config.get("model_type")
    markov_head_type = block_config.get("markov_head_type", "vanilla")
    has_markov_head = bool(block_config.get("markov_rank"))
    return {
        f"{model_type} layers": model_type not in ("qwen3", "llama"),
        "a sliding window": bool(sliding_window_of(layer_config)),
        "causal blocks": bool(block_config.get("causal") or block_config.get("is_causal")),
        f"a {markov_head_type} Markov head": has_markov_head and markov_head_type != "vanilla",
    }


def _unsupported_parts_of_dflash2(
    published: dict[str, Any], layer_config: dict[str, Any], sizes: dict[str, int]
) -> dict[str, object]:
    nested = published.get("dflash_config") or {}
    vocab_size = layer_config["vocab_size"]
    return {
        "only some of DFlash 2's convolutions and selector": len(sizes) < len(DFLASH2_KEYS),
        "a selector over a reduced vocabulary": (published.get("draft_vocab_size") or vocab_size) != vocab_size,
        "a selector that drafts from the anchor's slot": (published | nested).get("sample_from_anchor"),
        "a scale on its embeddings": nested.get("input_embedding_scale", 1) != 1,
        "a scale or a cap on its logits": nested.get("output_multiplier", 1) != 1
        or nested.get("final_logit_softcapping"),
        "layers without RoPE": layer_config.get("no_rope_layers"),
    }


def _samples_from_anchor_by_default(published: dict[str, Any]) -> bool:
    """Returns what an absent `sample_from_anchor` means. It is true only for DeepSpec's classes."""
    if LAYER_CONFIG_KEY in published:
        return False  # vLLM, which serves the speculators format, takes an absent flag as false
    return "DSpark" in str(published.get("architectures"))


def _drop_copy_of_target_weight(folder: Path, tensors: dict[str, Tensor], name: str, target_weight: Tensor) -> None:
    """Removes a tensor that the drafter shares with the target, and warns if the two differ."""
    if name not in tensors:
        return

    stored_weight = tensors.pop(name)
    if not is_copy(stored_weight, target_weight):
        log.warning("%s of %s is not the target's. The target's is used, as in SGLang and llama.cpp.", name, folder)


def _add_zero_markov_head(tensors: dict[str, Tensor], vocab_size: int, draft_vocab_size: int) -> None:
    """Adds a Markov head whose bias is always zero."""
    generator = torch.Generator().manual_seed(0)
    tensors["markov_head.markov_w1.weight"] = torch.randn(vocab_size, _ZERO_MARKOV_RANK, generator=generator)
    tensors["markov_head.markov_w2.weight"] = torch.zeros(draft_vocab_size, _ZERO_MARKOV_RANK)


def _pad_confidence_head(tensors: dict[str, Tensor], input_size: int) -> None:
    """Gives zero weights for the Markov embedding to a confidence head that was trained without it."""
    weight = tensors[_CONFIDENCE_WEIGHT]
    num_missing = max(0, input_size - weight.shape[1])
    tensors[_CONFIDENCE_WEIGHT] = F.pad(weight, (0, num_missing))

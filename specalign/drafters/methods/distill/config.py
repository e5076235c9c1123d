"""Configures the LoRA adapter: which layers it adapts, and where it is stored."""

import logging
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from specalign.drafters.formats.manifest import ADAPTER
from specalign.drafters.methods.distill.settings import Settings
from specalign.target.sizes import skeleton
from specalign.target.source import ModelSource
from specalign.utils.errors import require

log = logging.getLogger(__name__)

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
BASE_FILE = "base.json"  # identifies the adapter's base model, and how its vocabulary was aligned with the target's

_ALL_LINEAR = "all-linear"  # PEFT's name for every linear layer but the LM head


def adapter_folder(folder: Path) -> Path:
    """Returns where the adapter's files are: in a subfolder of an export, or at the top of a checkpoint."""
    return folder / ADAPTER if (folder / ADAPTER).is_dir() else folder


def make_lora_config(settings: Settings, model: nn.Module, added_token_ids: list[int]) -> Any:
    """Returns PEFT's config for the adapter. `added_token_ids` are the tokens that only the target has."""
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=_ALL_LINEAR if settings.modules == [_ALL_LINEAR] else list(settings.modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_trainable_token_indices(model, added_token_ids),
    )


def _trainable_token_indices(model: Any, added_token_ids: list[int]) -> list[int] | dict[str, list[int]] | None:
    """Tells PEFT to train the added tokens' rows of the embedding and of the LM head."""
    if not added_token_ids:
        return None
    log.info("The target has %d token(s) that the draft lacks; their embeddings are trained too.", len(added_token_ids))

    embedding = model.get_input_embeddings()
    lm_head = model.get_output_embeddings()
    if embedding.weight is lm_head.weight:
        return added_token_ids  # a plain list means the embedding, and PEFT keeps the LM head tied to it
    return {name: added_token_ids for name, module in model.named_modules() if module in (embedding, lm_head)}


def linear_layer_shapes(draft: ModelSource) -> dict[str, torch.Size]:
    """Returns the weight shape of every linear layer but the LM head, by module path. It loads no weights."""
    model = skeleton(draft)
    lm_head = model.get_output_embeddings()
    return {
        path: module.weight.shape
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not lm_head
    }


def matches_module(path: str, name: str) -> bool:
    """Returns whether an entry of `distill.modules` selects the linear layer at this module path."""
    return name in (path, _ALL_LINEAR) or path.endswith(f".{name}")


def require_known_modules(settings: Settings, draft: ModelSource) -> None:
    """Raises unless every entry of `distill.modules` selects a linear layer of the draft model."""
    if settings.modules == [_ALL_LINEAR]:
        return

    paths = list(linear_layer_shapes(draft))
    known_names = sorted({path.rpartition(".")[2] for path in paths})
    for name in settings.modules:
        require(
            any(matches_module(path, name) for path in paths),
            f"distill.modules names {name}, which is no linear layer inside {draft.name}. It has: "
            f"{', '.join(known_names)}.",
        )

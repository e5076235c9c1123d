"""A smaller model made from another: some of its layers, or its weights rounded to 8 bits."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from specalign.kernels.int8 import INT8_KEY, rounded
from specalign.target.architecture import decoder_layers
from specalign.target.loading import load_weights, stored_dtype
from specalign.target.sizes import skeleton
from specalign.target.source import ModelSource
from specalign.utils.errors import require

DERIVED_FOLDER = "drafts"  # in a run


def choose_layers(depth: int, count: int) -> list[int]:
    """The first ones and the last."""
    return [*range(count - 1), depth - 1]


def derived_config(source: ModelSource, config: Any, layers: Sequence[int] | None, is_rounded: bool) -> Any:
    config = copy.deepcopy(config)
    if layers:
        text, depth = config.get_text_config(decoder=True), source.text_config.num_hidden_layers
        for key, value in text.to_dict().items():
            if "layer" in key and isinstance(value, list) and len(value) == depth:
                setattr(text, key, [value[index] for index in layers])
        text.num_hidden_layers = len(layers)
    config.update({INT8_KEY: True} if is_rounded else {})
    return config


def require_derivable(source: ModelSource, layers: Sequence[int] | None) -> None:
    depth = source.text_config.num_hidden_layers
    require(not source.is_quantised, f"{source.name} is quantised, so no draft can be made from it. Give draft.model.")
    require(
        layers is None or (layers and list(layers) == sorted(set(layers) & set(range(depth)))),
        f"The draft's layers must be distinct, ascending and from 0 to {depth - 1} for {source.name}, not {layers}.",
    )


def require_same_layers(source: ModelSource, derived: ModelSource, layers: Sequence[int]) -> None:
    """Some configs choose a layer's kind by its number, as those with a few dense layers before the experts do."""
    old, new = (
        [{name: p.shape for name, p in layer.named_parameters()} for layer in decoder_layers(skeleton(each), each.name)]
        for each in (source, derived)
    )
    for place, index in enumerate(layers):
        require(
            old[index] == new[place],
            f"Layer {index} of {source.name} cannot be the draft's layer {place}, where its config has another kind of "
            "layer. Keep more of the first layers.",
        )


def write_derived(source: ModelSource, layers: Sequence[int] | None, is_rounded: bool, folder: Path) -> None:
    model = load_weights(source, torch.device("cpu"), stored_dtype(source))
    if layers:
        stack = decoder_layers(model, source.name)
        for index in sorted(set(range(len(stack))) - set(layers), reverse=True):
            del stack[index]
    model.config = derived_config(source, model.config, layers, is_rounded)
    # Not rounded yet: from weights on the grid, rounding would undo every small change that training makes.
    save_model(model, source, folder)


@torch.no_grad()
def round_if_marked(model: Any) -> None:
    for module in model.modules() if getattr(model.config, INT8_KEY, False) else ():
        if isinstance(module, nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight.copy_(rounded(weight))


def save_model(model: Any, like: ModelSource, folder: Path) -> None:
    """With the tokenizer and the special tokens of `like`, since engines compare them between draft and target."""
    stops, config = sorted(like.stop_ids), like.generation_config
    special_ids = {
        "bos_token_id": config.bos_token_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": config.pad_token_id if (config.pad_token_id or 0) >= 0 else None,
    }
    model.config.update(special_ids)
    # The model's sampling defaults may be ones that transformers loads but refuses to save.
    model.generation_config = GenerationConfig(**special_ids)
    # Saving imports DeepSpeed, which otherwise warns that it found no GPU.
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    model.save_pretrained(folder)
    like.tokenizer.save_pretrained(folder)

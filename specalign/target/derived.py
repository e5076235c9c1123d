"""Derives a draft model from another model, by keeping some of its layers or rounding its weights to 8 bits."""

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
from specalign.target.placement import stored_dtype
from specalign.target.sizes import skeleton
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights
from specalign.utils.errors import require

# The subfolder of a run that holds its derived draft models.
DERIVED_FOLDER = "drafts"


def choose_layers(depth: int, count: int) -> list[int]:
    """Returns the indices of the `count` layers to keep out of `depth`: the first ones, and the last."""
    return [*range(count - 1), depth - 1]


def derived_config(source: ModelSource, config: Any, layers: Sequence[int] | None, is_rounded: bool) -> Any:
    """Returns a copy of `config` that has only these layers, and is marked for int8 rounding if `is_rounded`."""
    config = copy.deepcopy(config)

    if layers:
        text_config = config.get_text_config(decoder=True)
        num_source_layers = source.text_config.num_hidden_layers
        for key, value in text_config.to_dict().items():
            has_entry_per_layer = "layer" in key and isinstance(value, list) and len(value) == num_source_layers
            if has_entry_per_layer:
                setattr(text_config, key, [value[index] for index in layers])
        text_config.num_hidden_layers = len(layers)

    if is_rounded:
        config.update({INT8_KEY: True})
    return config


def require_derivable(source: ModelSource, layers: Sequence[int] | None) -> None:
    """Raises `UserError` if the model is quantised, or if `layers` is not a valid choice of its layers."""
    num_layers = source.text_config.num_hidden_layers
    require(not source.is_quantised, f"{source.name} is quantised, so no draft can be made from it. Give draft.model.")
    if layers is None:
        return

    valid_layers = sorted(set(layers) & set(range(num_layers)))
    require(
        layers and list(layers) == valid_layers,
        f"The draft's layers must be distinct, ascending and from 0 to {num_layers - 1} for {source.name}, "
        f"not {layers}.",
    )


def require_same_layers(source: ModelSource, derived: ModelSource, layers: Sequence[int]) -> None:
    """Raises `UserError` if a kept layer's weights do not fit the layer at its new index in the derived model.

    Some configs choose a layer's kind by its index, such as those with a few dense layers before the expert layers.
    """
    source_shapes = _parameter_shapes_by_layer(source)
    derived_shapes = _parameter_shapes_by_layer(derived)
    for new_index, old_index in enumerate(layers):
        require(
            source_shapes[old_index] == derived_shapes[new_index],
            f"Layer {old_index} of {source.name} cannot be the draft's layer {new_index}, where its config has another "
            "kind of layer. Keep more of the first layers.",
        )


def _parameter_shapes_by_layer(source: ModelSource) -> list[dict[str, torch.Size]]:
    layers = decoder_layers(skeleton(source), source.name)
    return [{name: parameter.shape for name, parameter in layer.named_parameters()} for layer in layers]


def write_derived(source: ModelSource, layers: Sequence[int] | None, is_rounded: bool, folder: Path) -> None:
    """Saves the derived draft model to `folder`.

    `is_rounded` only marks the config, and the weights are saved unrounded. If training started from weights on the
    int8 grid, rounding them afterwards would undo every small update.
    """
    model = load_weights(source, torch.device("cpu"), stored_dtype(source))

    if layers:
        model_layers = decoder_layers(model, source.name)
        dropped_indices = set(range(len(model_layers))) - set(layers)
        for index in sorted(dropped_indices, reverse=True):
            del model_layers[index]

    model.config = derived_config(source, model.config, layers, is_rounded)
    save_model(model, like=source, folder=folder)


@torch.no_grad()
def round_if_marked(model: Any) -> None:
    """Rounds the weights of every linear layer to the int8 grid, in place, if the model's config is marked for it."""
    if not getattr(model.config, INT8_KEY, False):
        return

    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            # GPT-2's Conv1D is a linear layer that stores its weight transposed.
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight.copy_(rounded(weight))


def save_model(model: Any, like: ModelSource, folder: Path) -> None:
    """Saves a model with the tokenizer and special tokens of `like`, since engines compare them with the target's."""
    special_token_ids = _special_token_ids(like)
    model.config.update(special_token_ids)
    # The model's sampling defaults are dropped, as they may be ones that transformers loads but refuses to save.
    model.generation_config = GenerationConfig(**special_token_ids)

    # Saving imports DeepSpeed, which otherwise warns that it found no GPU.
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")

    model.save_pretrained(folder)
    like.tokenizer.save_pretrained(folder)


def _special_token_ids(source: ModelSource) -> dict[str, Any]:
    """Returns the model's BOS, EOS and padding ids, as config entries."""
    stop_ids = sorted(source.stop_ids)
    eos_token_id: int | list[int] | None = stop_ids or None
    if len(stop_ids) == 1:
        eos_token_id = stop_ids[0]

    pad_token_id = source.generation_config.pad_token_id
    if pad_token_id is not None and pad_token_id < 0:
        pad_token_id = None

    return {
        "bos_token_id": source.generation_config.bos_token_id,
        "eos_token_id": eos_token_id,
        "pad_token_id": pad_token_id,
    }

"""Loads a target's embedding, final norm and LM head, and none of its decoder layers.

transformers builds the model from a config that has no layers, and so reads only those tensors from the shards. Tensor
names, tied weights and the model's own kind of norm then need no code here.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from specalign.target.head import TargetHead
from specalign.target.logit_transform import find_logit_transform
from specalign.target.numerics import probe_tokens
from specalign.target.placement import Placement
from specalign.target.source import ModelSource
from specalign.target.weights import load_weights
from specalign.utils.errors import UserError, first_line, is_out_of_memory

# Config keys that count layers, or that size tensors with a part for each layer, as in Gemma 4.
_PER_LAYER_SIZES = ("hidden_size_per_layer_input", "num_kv_shared_layers")


@dataclass(frozen=True)
class LayerlessTarget:
    """Holds all that a trainer needs of the target, if something else runs its layers."""

    head: TargetHead
    final_norm: nn.Module

    @classmethod
    def load(cls, source: ModelSource, placement: Placement) -> "LayerlessTarget":
        """Raises `UserError` for a model that cannot run without layers. The target must not be an adapter."""
        try:
            with _without_load_report():
                model = load_weights(source, placement.device, placement.dtype, config=_without_layers(source.config))
            placement.linear.pack(model)
            final_norm = _find_final_norm(model, placement.device)
        except Exception as error:  # a model's code may fail in any way on a config with no layers
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(f"{source.name} cannot be loaded without its layers: {first_line(error)}") from error

        head = TargetHead(
            source,
            placement,
            config=source.text_config,
            embedding=model.get_input_embeddings(),
            lm_head=model.get_output_embeddings(),
            find_transform=functools.partial(find_logit_transform, model, source, placement),
        )
        return cls(head, final_norm)

    @torch.no_grad()
    def final_states(self, last_layer_output: Tensor) -> Tensor:
        """Turns the output of the last decoder layer into the states that the LM head reads."""
        placement = self.head.placement
        with torch.autocast(placement.device.type, enabled=False):
            return self.final_norm(last_layer_output.to(placement.device, placement.dtype))


def _without_layers(config: Any) -> Any:
    config = copy.deepcopy(config)
    text_config = config.get_text_config(decoder=True)
    text_config.num_hidden_layers = 0
    if getattr(text_config, "layer_types", None):
        text_config.layer_types = []
    for key in _PER_LAYER_SIZES:
        if getattr(text_config, key, None):
            setattr(text_config, key, 0)

    # Only layers are quantised, so the library that runs them need not be installed.
    vars(config).pop("quantization_config", None)
    return config


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Keeps transformers from listing every tensor of the layers as unused."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@torch.no_grad()
def _find_final_norm(model: Any, device: torch.device) -> nn.Module:
    """Runs the model once, and returns the last norm that ran."""
    called: list[nn.Module] = [nn.Identity()]
    with ExitStack() as hooks:
        for module in model.modules():
            if "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_pre_hook(lambda norm, _: called.append(norm)))
        input_ids = probe_tokens(model.get_output_embeddings().out_features, device)[None]
        model(input_ids=input_ids, use_cache=False)
    return called[-1]

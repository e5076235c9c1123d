"""Converts the parts that published drafters with decoder layers have in common, such as EAGLE and DSpark."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.common.layer_config import (
    DEFAULT_RMS_NORM_EPS,
    DEFAULT_ROPE_THETA,
    are_valid_aux_layer_ids,
    layer_config,
)
from specalign.drafters.formats.published import read_tensors
from specalign.target.architecture import layer_sizes
from specalign.target.head import TargetHead
from specalign.utils.errors import require

LAYER_CONFIG_KEY = "transformer_layer_config"  # the key under which the speculators library keeps the layers' config

_ROWS_PER_COMPARISON = 4096  # an embedding is compared in chunks, so that it is never held whole in fp32
_BF16_TOLERANCE = 2**-7  # the relative spacing of bfloat16 numbers


def read_layers(
    folder: Path, layer: dict[str, Any], target: TargetHead, lacking: dict[str, object]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the layer config in specalign's form, and all the drafter's tensors. `layer` is the published config.

    It raises `UserError` if the drafter has something that specalign cannot run. `lacking` adds the method's limits to
    that check: it maps the description of each to whether the drafter has it.
    """
    unsupported = [description for description, is_present in lacking.items() if is_present]
    _require_supported(folder, layer, unsupported)

    tensors = {}
    for stored_name, tensor in read_tensors(folder).items():
        name = stored_name.removeprefix("model.")
        # These only repeat what the target or the config supplies.
        is_redundant = name.startswith("verifier_") or name.endswith(".inv_freq")
        if not is_redundant:
            tensors[name] = tensor

    sizes = layer_sizes(SimpleNamespace(**layer), layer["hidden_size"])
    eps = layer.get("rms_norm_eps", DEFAULT_RMS_NORM_EPS)
    config = layer_config(sizes, eps, _read_rope(layer), target)
    config["vocab_size"] = len(tensors["t2d"]) if "t2d" in tensors else layer["vocab_size"]
    return config, tensors


def _require_supported(folder: Path, layer: dict[str, Any], unsupported_by_method: list[str]) -> None:
    """Raises one `UserError` that lists everything in the drafter that specalign cannot run."""
    unsupported = list(unsupported_by_method)
    if any(layer.get(key) for key in ("attention_bias", "qkv_bias", "mlp_bias")):
        unsupported.append("biases in its layers")

    activation = layer.get("hidden_act", "silu")
    if activation != "silu":
        unsupported.append(f"the activation {activation}")

    require(not unsupported, f"The drafter in {folder} has {' and '.join(unsupported)}, which specalign cannot run.")


def _read_rope(layer: dict[str, Any]) -> dict[str, Any]:
    """Reads the RoPE parameters as transformers 5 does, and so the engines. Nothing is inherited from the target."""
    parameters = layer.get("rope_parameters") or {}
    stated = dict(layer.get("rope_scaling") or parameters)

    rope = {
        "rope_type": stated.pop("type", "default"),  # older configs name this key "type"
        "rope_theta": parameters.get("rope_theta") or layer.get("rope_theta") or DEFAULT_ROPE_THETA,
    }
    if layer.get("partial_rotary_factor"):
        rope["partial_rotary_factor"] = layer["partial_rotary_factor"]
    return rope | stated


def is_copy(own: Tensor, shared: Tensor) -> bool:
    """Returns whether the drafter's tensor `own` equals the target's tensor `shared`, up to rounding to 16 bits."""
    if own.shape != shared.shape:
        return False

    chunks = zip(own.split(_ROWS_PER_COMPARISON), shared.split(_ROWS_PER_COMPARISON), strict=True)
    return all(
        torch.allclose(drafter_rows.float(), target_rows.float().cpu(), rtol=_BF16_TOLERANCE, atol=1e-6)
        for drafter_rows, target_rows in chunks
    )


def normalise_vocabulary_map(tensors: dict[str, Tensor], draft_vocab_size: int, vocab_size: int) -> None:
    """Removes `d2t` and `t2d` if the vocabulary is not reduced, and otherwise rebuilds a missing `t2d`, in place."""
    if draft_vocab_size == vocab_size:
        tensors.pop("d2t", None)
        tensors.pop("t2d", None)
    elif "t2d" not in tensors and "d2t" in tensors and tensors["d2t"].any():
        # Engines discard t2d, so a working drafter may lack it.
        token_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        tensors["t2d"] = torch.isin(torch.arange(vocab_size), token_ids)


def valid_aux_layer_ids(folder: Path, candidates: list[list[int]], target: TargetHead) -> list[list[int]]:
    """Returns those candidate lists of aux layer ids that fit the target, and raises `UserError` if none does."""
    num_layers = target.config.num_hidden_layers
    valid = [aux_layer_ids for aux_layer_ids in candidates if are_valid_aux_layer_ids(aux_layer_ids, num_layers)]
    require(
        valid,
        f"The drafter in {folder} reads the layers {candidates[0]}, which must ascend from 1 to {num_layers - 1} for "
        "this target. Use its own target.",
    )
    return valid

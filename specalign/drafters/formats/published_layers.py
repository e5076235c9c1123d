"""What reading a published EAGLE drafter has in common with reading a published DSpark."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specalign.drafters.common.layer_config import are_inner_layers, layer_config
from specalign.drafters.formats.published import read_tensors
from specalign.target.architecture import layer_sizes
from specalign.target.head import TargetHead
from specalign.utils.errors import require

NESTED = "transformer_layer_config"  # where speculators keeps the layers' config


def read_layers(
    folder: Path, layer: dict[str, Any], target: TargetHead, lacking: dict[str, object]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The layers' config and all tensors. `lacking` names what else the method cannot run, and whether it is there."""
    lacking = lacking | {
        "biases in its layers": any(layer.get(key) for key in ("attention_bias", "qkv_bias", "mlp_bias")),
        f"the activation {layer.get('hidden_act')}": layer.get("hidden_act", "silu") != "silu",
    }
    found = [what for what, is_present in lacking.items() if is_present]
    require(not found, f"The drafter in {folder} has {' and '.join(found)}, which specalign cannot run.")
    tensors = {name.removeprefix("model."): tensor for name, tensor in read_tensors(folder).items()}
    # Copies of what the target or the config supplies.
    tensors = {n: t for n, t in tensors.items() if not n.startswith("verifier_") and not n.endswith(".inv_freq")}
    sizes = layer_sizes(SimpleNamespace(**layer), layer["hidden_size"])
    config = layer_config(sizes, layer.get("rms_norm_eps", 1e-6), _rope(layer), target)
    return config | {"vocab_size": len(tensors["t2d"]) if "t2d" in tensors else layer["vocab_size"]}, tensors


def _rope(layer: dict[str, Any]) -> dict[str, Any]:
    """As transformers 5 reads it, and so the engines: the drafter inherits nothing from the target."""
    given = dict(layer.get("rope_scaling") or layer.get("rope_parameters") or {})
    theta = (layer.get("rope_parameters") or {}).get("rope_theta") or layer.get("rope_theta") or 10000.0
    partial = {key: layer[key] for key in ["partial_rotary_factor"] if layer.get(key)}
    return {"rope_type": given.pop("type", "default"), "rope_theta": theta} | partial | given


def is_copy(own: Tensor, shared: Tensor) -> bool:
    """Perhaps rounded to another dtype."""
    pieces = zip(own.split(4096), shared.split(4096), strict=True)
    return own.shape == shared.shape and all(
        torch.allclose(a.float(), b.float().cpu(), rtol=2**-7, atol=1e-6) for a, b in pieces
    )


def tidy_vocabulary(tensors: dict[str, Tensor], draft_vocab_size: int, vocab_size: int) -> None:
    if draft_vocab_size == vocab_size:
        for name in ("d2t", "t2d"):
            tensors.pop(name, None)
    elif "t2d" not in tensors and "d2t" in tensors and tensors["d2t"].any():
        # Engines discard the mask, so a drafter may lack it.
        tensors["t2d"] = torch.isin(torch.arange(vocab_size), tensors["d2t"] + torch.arange(len(tensors["d2t"])))


def valid_aux_layer_ids(folder: Path, readings: list[list[int]], target: TargetHead) -> list[list[int]]:
    depth = target.config.num_hidden_layers
    valid = [aux_layer_ids for aux_layer_ids in readings if are_inner_layers(aux_layer_ids, depth)]
    require(
        valid,
        f"The drafter in {folder} reads the layers {readings[0]}, and they must ascend from 1 to {depth - 1} for "
        "this target. Use its own target.",
    )
    return valid

"""As speculators_peer.py, for DSpark and DFlash."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import PreTrainedModel


@torch.no_grad()
def outputs(model, inputs):
    """What its forward pass hands to its loss: logits [anchors, slots, draft vocabulary], and confidence logits."""
    ids, hidden_states, anchors = inputs["input_ids"][None], inputs["features"][None], inputs["anchors"]
    mask, final = torch.zeros_like(ids).index_fill(1, anchors, 1), hidden_states[..., : model.fc.out_features]
    core = importlib.import_module(type(model).__module__)
    with mock.patch.object(core, "compute_metrics", return_value=(None, None)) as loss:
        model(hidden_states, ids, mask, final, torch.zeros_like(ids), max_anchors=len(anchors))
    found = {"logits": loss.call_args.args[0]}
    if getattr(model, "confidence_head", None):
        found["confidence"] = loss.call_args.args[2]
    return {key: value[0].unflatten(0, (len(anchors), -1)).contiguous() for key, value in found.items()}


@torch.no_grad()
def main(export, inputs, output):
    torch.manual_seed(0)
    inputs, config = load_file(inputs), SpeculatorModelConfig.from_pretrained(export)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(export, config=config).float()
    _, report = PreTrainedModel.from_pretrained.__func__(type(model), export, config=config, output_loading_info=True)
    (output / "keys.json").write_text(json.dumps({key: sorted(value) for key, value in report.items()}))
    save_file(outputs(model, inputs), output / "ours.safetensors")
    for name, parameter in model.named_parameters():
        if "embed_tokens" not in name and "lm_head" not in name:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(output / "theirs")
    save_file(outputs(model, inputs), output / "theirs.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

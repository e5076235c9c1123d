"""Runs a DSpark, DFlash or DFlash 2 export in the speculators package. It needs that package's own Python environment.

Arguments: an export in the speculators format, a safetensors file of inputs, and a folder for the results:

    keys.json           the report of transformers' loader on the export
    ours.safetensors    the outputs of the export
    theirs/             the same drafter with perturbed weights, as speculators saves it
    theirs.safetensors  the outputs of that drafter
"""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash2.model_definitions import CandidateSelector
from transformers import PreTrainedModel


@torch.no_grad()
def draft_outputs(model, inputs):
    """Returns the logits [anchors, block slots, draft vocabulary], and the confidence logits if the model has any."""
    input_ids = inputs["input_ids"][None]
    hidden_states = inputs["hidden_states"][None]
    anchors = inputs["anchors"]

    # speculators chooses its anchors among the positions of the loss mask.
    loss_mask = torch.zeros_like(input_ids).index_fill(1, anchors, 1)
    # The target's final states feed only the loss, so any tensor of the right shape will do.
    final_states = hidden_states[..., : model.fc.out_features]
    document_ids = torch.zeros_like(input_ids)

    # The forward pass does not return its logits, so read them from the arguments of its loss function.
    model_module = importlib.import_module(type(model).__module__)
    with (
        mock.patch.object(model_module, "compute_metrics", return_value=(None, None)) as compute_metrics,
        mock.patch.object(CandidateSelector, "score_candidates") as selector_calls,
    ):
        model(hidden_states, input_ids, loss_mask, final_states, document_ids, max_anchors=len(anchors))

    if hasattr(model, "candidate_selector"):
        unary_logits, hidden, predecessor_ids, _ = selector_calls.call_args.args
        candidate_ids, scores = model.candidate_selector.select(unary_logits, hidden, predecessor_ids)
        outputs = {"logits": torch.full_like(unary_logits, -torch.inf).scatter(-1, candidate_ids, scores)}
    else:
        outputs = {"logits": compute_metrics.call_args.args[0]}
    if getattr(model, "confidence_head", None):
        outputs["confidence"] = compute_metrics.call_args.args[2]
    return {name: tensor[0].unflatten(0, (len(anchors), -1)).contiguous() for name, tensor in outputs.items()}


@torch.no_grad()
def main(export, inputs_file, output_folder):
    torch.manual_seed(0)
    inputs = load_file(inputs_file)
    config = SpeculatorModelConfig.from_pretrained(export)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(export, config=config).float()

    # speculators' from_pretrained cannot return the loading report, so call transformers' directly.
    _, report = PreTrainedModel.from_pretrained.__func__(type(model), export, config=config, output_loading_info=True)
    keys = {kind: sorted(names) for kind, names in report.items()}
    (output_folder / "keys.json").write_text(json.dumps(keys))
    save_file(draft_outputs(model, inputs), output_folder / "ours.safetensors")

    for name, parameter in model.named_parameters():
        if "embed_tokens" not in name and "lm_head" not in name:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(output_folder / "theirs")
    save_file(draft_outputs(model, inputs), output_folder / "theirs.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Runs an EAGLE-3 export in the speculators package. It needs that package's own Python environment.

Arguments: an export in the speculators format, a safetensors file of inputs, and a folder for the results:

    keys.json           the report of transformers' loader on the export, and the keys that speculators would save
    VARIANT/            a random drafter for each of `VARIANTS`, as speculators saves it
    logits.safetensors  the logits of each variant under its name, and those of the export under "ours"
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import AutoConfig, PreTrainedModel

DEPTH = 4
# The arguments of `random_drafter` for each variant.
VARIANTS = {
    "plain": {},
    "norm-before-residual": {"norm_before_residual": True},
    "trainer-defaults": {"norm_before_fc": True, "norm_output": True, "sliding_window": 2048},
    "fc-norm": {"fc_norm": True, "draft_vocab_size": 260},
    "own-embedding": {"embed_requires_grad": True},
    "window": {"sliding_window": 5},
    "qwen3": {"family": "qwen3"},
}
SIZE_KEYS = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]


@torch.no_grad()
def draft_logits(model, inputs):
    """Returns the logits [depth, positions, draft vocabulary] of the training-time test in the model's forward pass."""
    input_ids = inputs["input_ids"][None]
    hidden_states = inputs["hidden_states"][None]
    document_ids = torch.zeros_like(input_ids)
    logits_by_depth = []

    def record_logits(module, args, logits):
        logits_by_depth.append(logits[0])

    with model.lm_head.register_forward_hook(record_logits):
        model(hidden_states, input_ids, document_ids, ttt_steps=DEPTH)
    return torch.stack(logits_by_depth)


def make_layer_config(template, family, sliding_window):
    """Returns the config of a decoder layer with the sizes of the drafter `template`, but another MLP and RoPE."""
    template_values = template.config.transformer_layer_config.to_dict()
    values = {key: template_values[key] for key in SIZE_KEYS}
    values["intermediate_size"] = 80
    values["initializer_range"] = 0.2
    values["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
    if sliding_window:
        values |= {"sliding_window": sliding_window, "layer_types": ["sliding_attention"], "use_sliding_window": True}

    config = AutoConfig.for_model(family, **values)
    config._attn_implementation = "eager"
    return config


@torch.no_grad()
def random_drafter(template, family="llama", sliding_window=None, **overrides):
    """Builds a random drafter for the target of the drafter `template`. `overrides` go into its speculators config."""
    options = {"draft_vocab_size": template.config.draft_vocab_size, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    options |= overrides
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=make_layer_config(template, family, sliding_window),
        speculators_config=template.config.speculators_config,
        **options,
    )

    model = Eagle3DraftModel(config).eval()
    model.load_vocab_mappings(template.t2d, template.d2t)
    model.load_verifier_weights()
    for name, parameter in model.named_parameters():
        # A frozen embedding must stay equal to the target's.
        if "embed_tokens" not in name or config.embed_requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def main(export, inputs_file, output_folder):
    torch.manual_seed(0)
    inputs = load_file(inputs_file)
    config = Eagle3SpeculatorConfig.from_pretrained(export)
    config.transformer_layer_config._attn_implementation = "eager"

    # speculators' from_pretrained cannot return the loading report, so call transformers' directly.
    _, report = PreTrainedModel.from_pretrained.__func__(
        Eagle3DraftModel, export, config=config, output_loading_info=True
    )
    model = SpeculatorModel.from_pretrained(export, config=config)
    keys = {kind: sorted(names) for kind, names in report.items()}
    keys["saved"] = sorted(set(model.state_dict()) - set(model._keys_to_ignore_on_save))
    (output_folder / "keys.json").write_text(json.dumps(keys))

    logits = {"ours": draft_logits(model, inputs)}
    for name, options in VARIANTS.items():
        variant = random_drafter(model, **options)
        variant.save_pretrained(output_folder / name)
        logits[name] = draft_logits(variant, inputs)
    save_file(logits, output_folder / "logits.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

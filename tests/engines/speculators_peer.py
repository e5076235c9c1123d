"""Runs in the environment of the speculators package, which cannot share specalign's.

Arguments: an export in its format, a file of inputs, and a folder for what it computes and saves.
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
VARIANTS = {
    "plain": ("llama", {}, {}),
    "norm-before-residual": ("llama", {"norm_before_residual": True}, {}),
    "trainer-defaults": ("llama", {"norm_before_fc": True, "norm_output": True}, {"sliding_window": 2048}),
    "fc-norm": ("llama", {"fc_norm": True, "draft_vocab_size": 260}, {}),
    "own-embedding": ("llama", {"embed_requires_grad": True}, {}),
    "window": ("llama", {}, {"sliding_window": 5}),
    "qwen3": ("qwen3", {}, {}),
}


@torch.no_grad()
def logits(model, inputs):
    """[depths, rows, draft vocabulary], from its own forward pass."""
    seen, ids = [], inputs["input_ids"][None]
    with model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        model(inputs["features"][None], ids, torch.zeros_like(ids), ttt_steps=DEPTH)
    return torch.stack(seen)


@torch.no_grad()
def random_drafter(like, family, flags, window):
    ours = like.config.transformer_layer_config.to_dict()
    keys = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
    layer = {key: ours[key] for key in keys} | {"intermediate_size": 80, "initializer_range": 0.2}
    layer |= window and window | {"layer_types": ["sliding_attention"], "use_sliding_window": True}
    layer = AutoConfig.for_model(family, **layer, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    layer._attn_implementation = "eager"
    options = {"draft_vocab_size": like.config.draft_vocab_size, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]} | flags
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer, speculators_config=like.config.speculators_config, **options
    )
    model = Eagle3DraftModel(config).eval()
    model.load_vocab_mappings(like.t2d, like.d2t)
    model.load_verifier_weights()
    for name, parameter in model.named_parameters():
        if "embed_tokens" not in name or config.embed_requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def main(export, inputs, output):
    torch.manual_seed(0)
    inputs, config = load_file(inputs), Eagle3SpeculatorConfig.from_pretrained(export)
    config.transformer_layer_config._attn_implementation = "eager"
    # Its own from_pretrained cannot return transformers' report.
    _, report = PreTrainedModel.from_pretrained.__func__(
        Eagle3DraftModel, export, config=config, output_loading_info=True
    )
    model = SpeculatorModel.from_pretrained(export, config=config)
    keys = {"saved": sorted(set(model.state_dict()) - set(model._keys_to_ignore_on_save))}
    (output / "keys.json").write_text(json.dumps(keys | {key: sorted(value) for key, value in report.items()}))
    computed = {"ours": logits(model, inputs)}
    for name, variant in VARIANTS.items():
        theirs = random_drafter(model, *variant)
        theirs.save_pretrained(output / name)
        computed[name] = logits(theirs, inputs)
    save_file(computed, output / "logits.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Runs each export, with the command on its model card, in as much of vLLM as works without a GPU."""

import json
import os
from pathlib import Path

import pytest
import runs
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from specalign.drafters.stored import StoredDrafter

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]

POSITIONS = [4, 9, 20]  # where the logits are compared
FROM_TARGET = ["model.embed_tokens.weight"]  # not in the export, since vLLM uses the target's


def serve_arguments(export):
    """Returns the arguments that follow `vllm serve` on the export's model card."""
    return runs.card_command(export, "vLLM")[2:]


@torch.no_grad()
def run_in_vllm(target_folder, folder, arguments):
    """Runs vllm_peer.py. Returns its summary of the loaded drafter, its logits, and the inputs that it was given."""
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    input_ids = torch.arange(30) * 7 + 3
    hidden_states = torch.cat(model(input_ids[None], output_hidden_states=True).hidden_states)
    inputs = {
        "input_ids": input_ids,
        "hidden_states": hidden_states,  # [layers + 1, tokens, hidden size]
        "final_states": hidden_states[-1],
        "embedding": model.model.embed_tokens.weight,
        "lm_head": model.lm_head.weight,
    }
    # safetensors refuses tensors that share memory.
    save_file({name: tensor.clone() for name, tensor in inputs.items()}, folder / "inputs")

    script = Path(__file__).with_name("vllm_peer.py")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    runs.execute(PYTHON, script, folder / "inputs", folder / "outputs", *arguments, env=environment)

    with safe_open(folder / "outputs", framework="pt") as file:
        summary = json.loads(file.metadata()["summary"])
        logits = file.get_tensor("logits")
    return summary, logits, inputs


@pytest.mark.parametrize(
    ("name", "layout", "unloaded"),
    [("distill", "", []), ("eagle3", "", FROM_TARGET), ("eagle3", "speculators", []), ("eagle1", "", FROM_TARGET)],
)
def test_it_loads_every_weight_and_gives_our_logits(zoo, tmp_path, name, layout, unloaded):
    run, target_folder = zoo.exported()
    export = run / "export" / name
    target = tiny.load(target_folder)

    arguments = [word.replace(str(export), str(export / layout)) for word in serve_arguments(export)]
    summary, vllm_logits, inputs = run_in_vllm(target_folder, tmp_path, arguments)
    assert summary["unloaded"] == unloaded
    assert summary["num_speculative_tokens"] == 3

    proposer = StoredDrafter.open(export).load(target)
    if proposer.aux_layer_ids:
        # At each position, EAGLE reads the next position's token.
        positions = POSITIONS
        anchors = [position + 1 for position in positions]
    else:
        positions = POSITIONS[:1]
        anchors = positions
    our_logits = tiny.forced_logits(proposer, target, inputs["input_ids"].tolist(), anchors, depth=1)
    torch.testing.assert_close(vllm_logits[positions], our_logits[:, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["medusa", "medusa-own"])
def test_medusa_runs_in_the_releases_that_the_card_names(zoo, tmp_path, name):
    run, target_folder = zoo.exported()
    export = run / "export" / name
    arguments = serve_arguments(export)

    version = runs.execute(PYTHON, "-c", "from importlib.metadata import version; print(version('vllm'))")
    release = tuple(int(number) for number in version.split(".")[:2])
    if release > (0, 32):
        with pytest.raises(AssertionError, match="Unknown speculative method 'medusa'"):
            run_in_vllm(target_folder, tmp_path, arguments)
        return

    summary, vllm_logits, inputs = run_in_vllm(target_folder, tmp_path, arguments)
    assert summary["unloaded"] == []

    module = StoredDrafter.open(export).load(tiny.load(target_folder)).module
    our_logits = module.logits(inputs["final_states"], num_heads=1)[:, 0]
    # Our logits cover the draft vocabulary, and vLLM's cover the target's.
    token_ids = torch.arange(tiny.NUM_TOKENS) if module.token_map is None else module.token_map
    assert torch.equal(vllm_logits.argmax(-1), token_ids[our_logits.argmax(-1)])
    torch.testing.assert_close(vllm_logits[:, token_ids], our_logits, atol=1e-3, rtol=0)

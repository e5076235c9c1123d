"""Compares EAGLE-3, DSpark, DFlash and DFlash 2 with the vLLM project's speculators package.

It loads our exports, we load the drafters that it saves, and both must compute the same logits.
"""

import json
import os
from pathlib import Path

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign.drafters.methods.dspark.proposer import BlockProposer
from specalign.drafters.stored import StoredDrafter

PYTHON = os.environ.get("SPECULATORS_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs SPECULATORS_PYTHON")]

DEPTH = 4
ANCHORS = [5, 6, 10, 18, 21]  # the positions to draft from


def example_ids(zoo):
    """Returns the token ids of the one sequence that every test here drafts along."""
    return zoo.rows("llama")[0].input_ids


def train_and_export(zoo, name, folder):
    trainer, checkpoint = zoo.trained("llama", name)
    return tiny.export(trainer, checkpoint, folder / "export")


@torch.no_grad()
def aux_hidden_states(zoo, export, config_key):
    """Returns the concatenated hidden states of the layers that the export's config lists under `config_key`.

    They come from transformers and not from specalign, so that wrong layer ids in the export are detected.
    """
    config = json.loads((export / "speculators" / "config.json").read_text())
    input_ids = torch.tensor([example_ids(zoo)])
    hidden_states = zoo.reference("llama")(input_ids, output_hidden_states=True).hidden_states
    return torch.cat([hidden_states[layer_id][0] for layer_id in config[config_key]], dim=-1)


def run_in_speculators(script_name, export, inputs, output_folder):
    """Runs one of the scripts beside this file in the environment of the speculators package."""
    script = Path(__file__).with_name(script_name)
    inputs_file = output_folder / "inputs.safetensors"
    save_file(inputs, inputs_file)

    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    runs.execute(PYTHON, script, export / "speculators", inputs_file, output_folder, env=environment)


def specalign_logits(zoo, proposer, depth):
    """Returns the proposer's teacher-forced logits [anchors, depth, draft vocabulary]."""
    logits = tiny.forced_logits(proposer, zoo.target("llama"), example_ids(zoo), ANCHORS, depth)
    token_ids = proposer.module.token_ids
    return logits if token_ids is None else logits[..., token_ids]


@pytest.fixture(scope="module")
def eagle_folder(zoo, tmp_path_factory):
    """Returns a folder with our EAGLE-3 export, and with all that speculators_peer.py writes for it."""
    folder = tmp_path_factory.mktemp("speculators")
    input_ids = torch.tensor(example_ids(zoo))
    export = train_and_export(zoo, "eagle3", folder)
    hidden_states = aux_hidden_states(zoo, export, config_key="eagle_aux_hidden_state_layer_ids")

    # EAGLE pairs the target's hidden states at each position with the next token.
    inputs = {"hidden_states": hidden_states[:-1], "input_ids": input_ids[1:]}
    run_in_speculators("speculators_peer.py", export, inputs, output_folder=folder)
    return folder


def max_logit_error(zoo, drafter_folder, speculators_logits, depth=DEPTH):
    """Compares our logits for an EAGLE-3 drafter with speculators' [depth, positions, draft vocabulary]."""
    proposer = StoredDrafter.open(drafter_folder).load(zoo.target("llama"))
    actual = specalign_logits(zoo, proposer, depth)

    # speculators' inputs are shifted by one token.
    positions = [anchor - 1 for anchor in ANCHORS]
    expected = speculators_logits[:depth, positions].transpose(0, 1)
    assert expected.std() > 0.5
    return float((actual - expected).abs().max())


def test_it_loads_our_export_whole(eagle_folder):
    keys = json.loads((eagle_folder / "keys.json").read_text())
    assert keys["missing_keys"] == keys["unexpected_keys"] == keys["mismatched_keys"] == []
    assert sorted(load_file(eagle_folder / "export" / "speculators" / "model.safetensors")) == keys["saved"]


def test_its_logits_for_our_export_are_ours(zoo, eagle_folder):
    speculators_logits = load_file(eagle_folder / "logits.safetensors")["ours"]
    error = max_logit_error(zoo, eagle_folder / "export", speculators_logits)
    print(error)
    assert error < 1e-3


@pytest.mark.parametrize(
    "name", ["plain", "norm-before-residual", "trainer-defaults", "fc-norm", "own-embedding", "qwen3", "window"]
)
def test_its_drafters_import_and_match(zoo, eagle_folder, name):
    # At later depths, speculators' training keeps the first step's sliding window. Engines and specalign move it.
    depth = 1 if name == "window" else DEPTH
    speculators_logits = load_file(eagle_folder / "logits.safetensors")[name]
    error = max_logit_error(zoo, eagle_folder / name, speculators_logits, depth)
    print(error)
    assert error < 1e-3


@pytest.mark.parametrize("name", ["dspark", "dflash", "dflash2"])
def test_block_drafters_match_in_both_directions(zoo, tmp_path, name):
    target = zoo.target("llama")
    ids = example_ids(zoo)
    export = train_and_export(zoo, name, tmp_path)
    inputs = {
        "hidden_states": aux_hidden_states(zoo, export, config_key="aux_hidden_state_layer_ids"),
        "input_ids": torch.tensor(ids),
        "anchors": torch.tensor(ANCHORS),
    }
    run_in_speculators("speculators_block_peer.py", export, inputs, output_folder=tmp_path)

    loading_problems = json.loads((tmp_path / "keys.json").read_text())
    assert not any(loading_problems.values())

    for drafter_folder, outputs_file in ((export, "ours.safetensors"), (tmp_path / "theirs", "theirs.safetensors")):
        proposer = StoredDrafter.open(drafter_folder).load(target)
        expected = load_file(tmp_path / outputs_file)

        # The first slot of a DFlash block drafts nothing.
        expected_logits = expected["logits"][:, -DEPTH:]
        logits = specalign_logits(zoo, proposer, DEPTH)
        is_candidate = expected_logits.isfinite()  # every token is, except in DFlash 2
        assert torch.equal(logits.isfinite(), is_candidate)
        error = float((logits - expected_logits)[is_candidate].abs().max())
        print(error)
        assert error < 1e-3
        assert expected_logits[is_candidate].std() > 0.5

        if name == "dspark":
            # speculators does not calibrate its confidences.
            proposer.module.config.pop("confidence_calibration", None)
            uncalibrated = BlockProposer(proposer.module, target)
            drafts, _ = tiny.forced_drafts(uncalibrated, target, ids, ANCHORS, DEPTH)
            confidences = torch.cat([draft.confidences for draft in drafts])
            torch.testing.assert_close(confidences, expected["confidence"].sigmoid(), atol=1e-4, rtol=0)

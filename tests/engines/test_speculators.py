"""EAGLE-3, DSpark and DFlash against the vLLM project's own implementation, in both directions."""

import json
import os
from pathlib import Path

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign.drafters.stored import StoredDrafter

PYTHON = os.environ.get("SPECULATORS_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs SPECULATORS_PYTHON")]
DEPTH, ROWS = 4, (4, 5, 9, 17, 20)


@torch.no_grad()
def hidden_states_of(zoo, layout, key):
    """From transformers, so that the layer ids are checked too."""
    ids = torch.tensor([zoo.rows("llama")[0].input_ids])
    states = zoo.reference("llama")(ids, output_hidden_states=True).hidden_states
    return torch.cat(
        [states[layer_id][0] for layer_id in json.loads((layout / "config.json").read_text())[key]], dim=-1
    )


def run_peer(script, export, inputs, folder):
    save_file(inputs, folder / "inputs.safetensors")
    arguments = Path(__file__).with_name(script), export / "speculators", folder / "inputs.safetensors", folder
    runs.execute(PYTHON, *arguments, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})


@pytest.fixture(scope="module")
def peer(zoo, tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("speculators"), zoo.rows("llama")[0].input_ids
    export = tiny.export(*zoo.trained("llama", "eagle3"), folder / "export")
    hidden_states = hidden_states_of(zoo, export / "speculators", "eagle_aux_hidden_state_layer_ids")
    run_peer(
        "speculators_peer.py", export, {"features": hidden_states[:-1], "input_ids": torch.tensor(ids[1:])}, folder
    )
    return folder


def difference(zoo, peer, folder, name, depth=DEPTH):
    target, ids = zoo.target("llama"), zoo.rows("llama")[0].input_ids
    proposer = StoredDrafter.open(folder).load(target)
    ours = tiny.forced_logits(proposer, target, ids, [row + 1 for row in ROWS], depth)
    theirs = load_file(peer / "logits.safetensors")[name][:depth, ROWS].transpose(0, 1)
    token_ids = proposer.module.token_ids
    assert theirs.std() > 0.5
    return float((ours[..., slice(None) if token_ids is None else token_ids] - theirs).abs().max())


def test_it_loads_our_export_whole(peer):
    keys = json.loads((peer / "keys.json").read_text())
    assert keys["missing_keys"] == keys["unexpected_keys"] == keys["mismatched_keys"] == []
    assert sorted(load_file(peer / "export" / "speculators" / "model.safetensors")) == keys["saved"]


def test_its_logits_for_our_export_are_ours(zoo, peer):
    print(largest := difference(zoo, peer, peer / "export", "ours"))
    assert largest < 1e-3


@pytest.mark.parametrize(
    "name", ["plain", "norm-before-residual", "trainer-defaults", "fc-norm", "own-embedding", "qwen3", "window"]
)
def test_its_drafters_import_and_match(zoo, peer, name):
    # At later depths its training keeps the first step's window, where engines and specalign move it along.
    print(largest := difference(zoo, peer, peer / name, name, 1 if name == "window" else DEPTH))
    assert largest < 1e-3


@pytest.mark.parametrize("name", ["dspark", "dflash"])
def test_block_drafters_match_in_both_directions(zoo, tmp_path, name):
    target, ids, anchors = zoo.target("llama"), zoo.rows("llama")[0].input_ids, [row + 1 for row in ROWS]
    export = tiny.export(*zoo.trained("llama", name), tmp_path / "export")
    hidden_states = hidden_states_of(zoo, export / "speculators", "aux_hidden_state_layer_ids")
    inputs = {"features": hidden_states, "input_ids": torch.tensor(ids), "anchors": torch.tensor(anchors)}
    run_peer("speculators_block_peer.py", export, inputs, tmp_path)
    assert not any(json.loads((tmp_path / "keys.json").read_text()).values())
    for folder, file in ((export, "ours"), (tmp_path / "theirs", "theirs")):
        proposer, theirs = StoredDrafter.open(folder).load(target), load_file(tmp_path / f"{file}.safetensors")
        ours, token_ids = tiny.forced_logits(proposer, target, ids, anchors, DEPTH), proposer.module.token_ids
        # DFlash's first slot drafts nothing.
        ours, logits = ours[..., slice(None) if token_ids is None else token_ids], theirs["logits"][:, -DEPTH:]
        print(largest := float((ours - logits).abs().max()))
        assert largest < 1e-3 and logits.std() > 0.5
        if name == "dspark":
            proposer.module.config.pop("confidence_calibration", None)
            confidences = [draft.confidences for draft in tiny.forced_drafts(proposer, target, ids, anchors, DEPTH)[0]]
            torch.testing.assert_close(torch.stack(confidences), theirs["confidence"].sigmoid(), atol=1e-4, rtol=0)

"""EAGLE-3 against the vLLM project's own implementation, in both directions."""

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


@pytest.fixture(scope="module")
def peer(zoo, tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("speculators"), zoo.rows("llama")[0].input_ids
    export = tiny.export(*zoo.trained("llama", "eagle3"), folder / "export")
    # The features come from transformers too, so that the layer ids are checked.
    with torch.no_grad():
        states = zoo.reference("llama")(torch.tensor([ids]), output_hidden_states=True).hidden_states
    taps = json.loads((export / "speculators" / "config.json").read_text())["eagle_aux_hidden_state_layer_ids"]
    features = torch.cat([states[tap][0, :-1] for tap in taps], dim=-1)
    save_file({"features": features, "input_ids": torch.tensor(ids[1:])}, folder / "inputs.safetensors")
    script, eager = Path(__file__).with_name("speculators_peer.py"), os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    runs.execute(PYTHON, script, export / "speculators", folder / "inputs.safetensors", folder, env=eager)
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

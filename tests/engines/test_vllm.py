"""The cards' commands and the exports, in as much of vLLM as runs without a GPU."""

import json
import os
from pathlib import Path

import pytest
import runs
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from specalign.drafters.stored import StoredDrafter

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]
ROWS = [4, 9, 20]
SHARED = ["model.embed_tokens.weight"]  # vLLM puts the target's in its place


@torch.no_grad()
def in_vllm(zoo, folder, arguments):
    target = zoo.exported()[1]
    model, ids = tiny.AutoModelForCausalLM.from_pretrained(target), torch.arange(30) * 7 + 3
    states = torch.cat(model(ids[None], output_hidden_states=True).hidden_states)
    inputs = {"input_ids": ids, "states": states, "final": states[-1]}
    inputs |= {"embedding": model.model.embed_tokens.weight, "head": model.lm_head.weight}
    save_file({name: tensor.clone() for name, tensor in inputs.items()}, folder / "inputs")
    script, offline = Path(__file__).with_name("vllm_peer.py"), os.environ | {"HF_HUB_OFFLINE": "1"}
    runs.execute(PYTHON, script, folder / "inputs", folder / "outputs", *arguments, env=offline)
    with safe_open(folder / "outputs", "pt") as file:
        return json.loads(file.metadata()["facts"]), file.get_tensor("logits"), inputs


@pytest.mark.parametrize(
    ("name", "layout", "unloaded"),
    [("distill", "", []), ("eagle3", "", SHARED), ("eagle3", "speculators", []), ("eagle1", "", SHARED)],
)
def test_it_loads_every_weight_and_gives_our_logits(zoo, tmp_path, name, layout, unloaded):
    export, target = zoo.exported()[0] / "export" / name, tiny.load(zoo.exported()[1])
    arguments = [word.replace(str(export), str(export / layout)) for word in runs.card_command(export, "vLLM")[2:]]
    facts, logits, inputs = in_vllm(zoo, tmp_path, arguments)
    assert (facts["unloaded"], facts["length"]) == (unloaded, 3)
    proposer, ids = StoredDrafter.open(export).load(target), inputs["input_ids"].tolist()
    # An EAGLE row is one position behind the token that it reads.
    anchors = [row + bool(proposer.aux_layer_ids) for row in ROWS]
    ours = tiny.forced_logits(proposer, target, ids, anchors[:1] + anchors[1:] * bool(proposer.aux_layer_ids), 1)[:, 0]
    torch.testing.assert_close(logits[ROWS[: len(ours)]], ours, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["medusa", "medusa-own"])
def test_medusa_runs_in_the_releases_that_the_card_names(zoo, tmp_path, name):
    export = zoo.exported()[0] / "export" / name
    release = runs.execute(PYTHON, "-c", "import importlib.metadata as m; print(m.version('vllm'))")
    arguments = runs.card_command(export, "vLLM")[2:]
    if tuple(map(int, release.split(".")[:2])) > (0, 32):
        with pytest.raises(AssertionError, match="Unknown speculative method 'medusa'"):
            in_vllm(zoo, tmp_path, arguments)
        return
    facts, logits, inputs = in_vllm(zoo, tmp_path, arguments)
    module = StoredDrafter.open(export).load(tiny.load(zoo.exported()[1])).module
    ours = torch.cat([module.logits(final[None], 1) for final in inputs["final"]])
    token_ids = torch.arange(tiny.NUM_TOKENS) if module.token_map is None else module.token_map
    assert facts["unloaded"] == [] and torch.equal(logits.argmax(-1), token_ids[ours.argmax(-1)])
    torch.testing.assert_close(logits[:, token_ids], ours, atol=1e-3, rtol=0)

"""Checks that logits which are NaN or infinite stop decoding, and never become tokens."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign import SpeculativeDecoder, UserError
from specalign.target.runner import ModelRunner

BAD_TOKEN = tiny.make_tokenizer().convert_tokens_to_ids("~")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns a model, and a copy with infinity in one row of its embedding."""
    root = tmp_path_factory.mktemp("models")
    healthy = tiny.make_model(root / "healthy", "qwen3")
    damaged = shutil.copytree(healthy, root / "damaged")
    tensors = load_file(healthy / "model.safetensors")
    tensors["model.embed_tokens.weight"][BAD_TOKEN] = torch.inf
    save_file(tensors, damaged / "model.safetensors", {"format": "pt"})
    return healthy, damaged


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("shape", [None, 3])
def test_the_decoder_raises_and_stays_usable(models, shape, temperature):
    healthy, damaged = models
    decoder = SpeculativeDecoder.from_pretrained(damaged, shape and healthy, shape, device="cpu")
    before = decoder.generate("Hi", 4).token_ids

    with pytest.raises(UserError, match="target's logits are NaN or infinite"):
        decoder.generate_batch(["Hi", "A longer prompt, with ~ in it"], 8, temperature, seed=0)
    assert decoder.generate("Hi", 4).token_ids == before


@pytest.mark.parametrize("shape", [None, 3])
def test_it_raises_in_a_round_that_reads_the_bad_token(models, tmp_path, shape):
    healthy, _ = models
    answer = SpeculativeDecoder.from_pretrained(healthy, device="cpu").generate([5, 6, 7], 8).token_ids
    damaged = shutil.copytree(healthy, tmp_path / "damaged")
    tensors = load_file(healthy / "model.safetensors")
    tensors["model.embed_tokens.weight"][answer[2]] = torch.nan
    save_file(tensors, damaged / "model.safetensors", {"format": "pt"})

    decoder = SpeculativeDecoder.from_pretrained(damaged, shape and healthy, shape, device="cpu")
    with pytest.raises(UserError, match="target's logits"):
        decoder.generate([5, 6, 7], 8)


def test_a_broken_drafter_changes_no_output(models, monkeypatch):
    healthy, _ = models
    decoder = SpeculativeDecoder.from_pretrained(healthy, healthy, 3, device="cpu")
    expected = decoder.generate("~", 8).token_ids
    # Loading refuses weights that are not finite, so this stands for an overflow.
    forward = ModelRunner.forward_step

    def overflowing(runner, *arguments, **options):
        output = forward(runner, *arguments, **options)
        if runner is not decoder._target:
            output.logits.fill_(torch.nan)
        return output

    monkeypatch.setattr(ModelRunner, "forward_step", overflowing)
    assert decoder.generate("~", 8).token_ids == expected
    assert decoder.generate("~", 8, temperature=1, top_k=1, seed=0).token_ids == expected


def test_generate_stops_and_names_the_row(models, tmp_path):
    (tmp_path / "data.txt").write_text("a\nb\nc ~\nd\n")
    settings = [f"target.model={models[1]}", f"data.path={tmp_path}/data.txt", "generate.max_new_tokens=4"]
    with pytest.raises(UserError, match="The prompt at line 3: The target's logits"):
        tiny.command(f"run_dir={tmp_path}/run", "stage=generate", *settings)
    assert not (tmp_path / "run" / "corpus").exists()

"""Tests the public decoder: its prompts and arguments, the models that it loads, and its messages for mistakes."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.target.source import ModelSource

FOUR_BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.fixture(scope="module")
def decoder(zoo):
    return SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.draft("llama"), 2, device="cpu")


def test_the_three_kinds_of_prompt_agree(decoder):
    tokenizer = tiny.make_tokenizer()
    messages = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    results = [decoder.generate(prompt, 8) for prompt in ("Hi", messages, ids, torch.tensor(ids))]
    assert len({tuple(result.token_ids) for result in results}) == 1
    assert results[0].text == tokenizer.decode(results[0].token_ids, skip_special_tokens=True)
    assert all(type(token) is int for token in results[0].token_ids)


def test_numbers_of_other_libraries_work(decoder):
    expected = decoder.generate("Hi", 8).token_ids
    assert decoder.generate("Hi", np.int64(4), temperature=None).token_ids == expected[:4]
    assert decoder.generate("Hi", 8, np.float32(1), top_k=np.int64(1)).token_ids == expected

    until_stop = expected[: expected.index(expected[2]) + 1]
    for stop_ids in (torch.tensor(expected[2:3]), np.array(expected[2:3]), [torch.tensor(expected[2])], expected[2]):
        assert decoder.generate("Hi", 8, stop_token_ids=stop_ids).token_ids == until_stop


def test_generation_settings_that_are_not_applied_are_named(zoo, tmp_path, caplog):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    settings = {"num_beams": 2, "stop_strings": ["a"], "guidance_scale": 1.5, "forced_bos_token_id": 0, "min_length": 0}
    tiny.edit_json(folder / "generation_config.json", **settings)
    SpeculativeDecoder.from_pretrained(folder, device="cpu")
    assert "sets num_beams, guidance_scale, stop_strings, forced_bos_token_id, which" in caplog.text


def test_a_seed_fixes_the_output(decoder):
    first, again, other = (decoder.generate("Hi", 12, 1.0, 50, 0.9, seed).token_ids for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "A prompt is"),
        ({"prompt": [[1, 2]]}, "flat list"),
        ({"prompt": [1.5]}, "flat list"),
        ({"prompt": [260]}, "outside"),
        ({"prompt": [-1]}, "outside"),
        ({"prompt": [1] * 256}, "context is 256"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"stop_token_ids": ["end"]}, "For texts, give stop"),
        ({"stop_token_ids": "end"}, "For texts, give stop"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
    ],
)
def test_bad_requests_name_their_cause(decoder, arguments, message):
    with pytest.raises(UserError, match=message):
        decoder.generate(**{"prompt": "Hi"} | arguments)


@pytest.mark.parametrize("shape", [0, -2, "tree:3x3", "bush", 2.5, "tree:8x2", "chain:3@1.5"])
def test_bad_shapes_are_refused(zoo, shape):
    with pytest.raises(UserError, match=r"draft shape|only chains"):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.draft("llama"), shape)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drafter": "layers:4"}, "from 1 to 3"),
        ({"drafter": "layers:two"}, "from 1 to 3"),
        ({"drafter": 5}, "A drafter is"),
        ({"drafter": ["lookup", "layers:1"], "draft_shape": 3}, "several drafters"),
        ({"verification": "fast"}, "block, token, typical"),
        ({"drafter": "lookup", "ssd": True}, "language model of its own"),
        ({"ssd": True, "draft_shape": "auto"}, "fixed chain"),
        ({"ssd": True, "ssd_fan_out": 0}, "ssd_fan_out"),
        ({"ssd": True, "ssd_damping": 2}, "ssd_damping"),
        ({"ssd_device": "cpu"}, "needs ssd=True"),
    ],
)
def test_bad_drafters_are_refused_before_any_weights_load(zoo, monkeypatch, arguments, message):
    monkeypatch.setattr("specalign.api.decoder.ModelRunner", None)
    with pytest.raises(UserError, match=message):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), **{"drafter": zoo.draft("llama")} | arguments)


def test_a_chain_beyond_the_last_head_is_cut_and_says_so(zoo, caplog):
    decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), zoo.trained("llama", "medusa")[1], 9)
    assert decoder.draft_shape == "chain:4"
    assert "reaches 4 tokens" in caplog.text


def test_a_draft_with_a_shorter_context_just_stops_drafting(zoo, tmp_path):
    draft = tiny.make_model(tmp_path, "gpt2", max_position_embeddings=12)
    decoder = SpeculativeDecoder.from_pretrained(zoo.folder("gpt2"), draft, device="cpu")
    for prompt in ([5], [5, 6] * 10):
        assert decoder.generate(prompt, 20).token_ids == tiny.reference_answer(zoo.reference("gpt2"), prompt, 20)


def test_the_generation_config_is_followed_or_named(zoo, tmp_path, caplog):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    settings = {"eos_token_id": list(range(2, 260, 20)), "repetition_penalty": 1.8}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    decoder = SpeculativeDecoder.from_pretrained(folder, "lookup", device="cpu")
    for prompt in tiny.random_prompts(4):
        expected = tiny.reference_answer(AutoModelForCausalLM.from_pretrained(folder), prompt, 60)
        assert decoder.generate(prompt, 60).token_ids == expected
    (folder / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 2, "eos_token_id": 9}))
    SpeculativeDecoder.from_pretrained(folder)
    assert "no_repeat_ngram_size" in caplog.text
    assert "does not stop" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [260, 261]},
        {"use_dora": True},
    ],
    ids=["lora-on-embeddings", "modules_to_save", "trainable_tokens", "dora"],
)
def test_adapters_as_people_save_them(zoo, tmp_path, family, lora):
    reference = tiny.make_adapter(tmp_path, zoo.folder(family), **lora)
    prompt = [260, 40, 50, 261]
    decoder = SpeculativeDecoder.from_pretrained(tmp_path, "lookup", device="cpu")
    assert decoder.generate(prompt, 20).token_ids == tiny.reference_answer(reference, prompt, 20)


def test_an_adapter_brings_its_chat_template(zoo):
    decoder = SpeculativeDecoder.from_pretrained(zoo.folder("adapter"), device="cpu")
    ids = [260, *tiny.make_tokenizer().encode("Hi", add_special_tokens=False), 261]
    assert decoder.generate("Hi", 12).token_ids == tiny.reference_answer(zoo.reference("adapter"), ids, 12)


def drop_tensors(path, word):
    save_file({name: tensor for name, tensor in load_file(path).items() if word not in name}, path)


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("llama", lambda f: tiny.edit_json(f / "config.json", quantization_config=FOUR_BIT), "bitsandbytes|quantiz"),
        ("adapter", lambda f: (f / "adapter_model.safetensors").write_bytes(b"torn"), "Cannot read the adapter"),
        ("adapter", lambda f: tiny.edit_json(f / "adapter_config.json", peft_type="NEW"), "PEFT cannot read"),
        ("adapter", lambda f: tiny.edit_json(f / "adapter_config.json", base_model_name_or_path="/no"), "is missing"),
        ("llama", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled weights are not read"),
        ("llama", lambda f: (f / "model.safetensors").write_bytes(b"torn"), "Cannot load"),
        ("llama", lambda f: drop_tensors(f / "model.safetensors", "1.mlp"), "lacks 3 tensor"),
        ("llama", lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        ("llama", lambda f: (f / "config.json").write_text("{"), "cannot read the config"),
        ("adapter", lambda f: drop_tensors(f / "adapter_model.safetensors", "layers.1"), "missing"),
        ("adapter", lambda f: [drop_tensors(f / "adapter_model.safetensors", w) for w in ("emb", "head")], "adds 2"),
    ],
)
def test_damaged_models_name_their_cause(zoo, tmp_path, family, damage, message):
    damage(shutil.copytree(zoo.folder(family), tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        SpeculativeDecoder.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_models_custom_code_is_downloaded_only_when_trusted(zoo, monkeypatch, trusted):
    asked = {}
    monkeypatch.setattr("specalign.target.hub.snapshot_download", lambda _, **k: asked.update(k) or zoo.folder("llama"))
    ModelSource.find("org/model", trust_remote_code=trusted)
    assert ("*.py" in asked["allow_patterns"]) == trusted


def test_a_models_custom_code_is_not_run_unasked(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="trust_remote_code"):
        SpeculativeDecoder.from_pretrained(folder)
    assert not (tmp_path / "ran").exists()

"""The layouts and vocabularies of exports, and what happens when a drafter and a target do not belong together."""

import json
import shutil

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specalign import SpeculativeDecoder, UserError
from specalign.data.example import Example
from specalign.drafters.common.layer_config import rotary_frequencies
from specalign.drafters.common.vocabulary import likeliest_tokens, rank_tokens
from specalign.drafters.methods.eagle.config import choose_aux_layer_ids
from specalign.drafters.methods.eagle.settings import Settings
from specalign.drafters.stored import StoredDrafter


def layer_shapes(prefix, input_width, key_width=64, mlp_width=96):
    shapes = {
        "self_attn.q_proj": [128, input_width],
        "self_attn.k_proj": [key_width, input_width],
        "self_attn.v_proj": [key_width, input_width],
        "self_attn.o_proj": [64, 128],
        "mlp.gate_proj": [mlp_width, 64],
        "mlp.up_proj": [mlp_width, 64],
        "mlp.down_proj": [64, mlp_width],
        "post_attention_layernorm": [64],
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def medusa_shapes(num_layers):
    shapes = {}
    for head in range(4):
        for layer in range(num_layers):
            shapes[f"blocks.{head}.layers.{layer}.weight"] = [64, 64]
            shapes[f"blocks.{head}.layers.{layer}.bias"] = [64]
    return shapes


def qwen3_shapes(num_layers, **sizes):
    norms = {"input_layernorm": [64], "self_attn.q_norm": [32], "self_attn.k_norm": [32]}
    shapes = {"fc.weight": [64, 192], "hidden_norm.weight": [64], "norm.weight": [64]}
    for index in range(num_layers):
        shapes |= layer_shapes(f"layers.{index}", 64, **sizes)
        shapes |= {f"layers.{index}.{name}.weight": shape for name, shape in norms.items()}
    return shapes


LAYOUTS = {
    "dflash": qwen3_shapes(1, key_width=128, mlp_width=64),
    "dspark": qwen3_shapes(2)
    | {"lm_head.weight": [150, 64], "d2t": [150], "t2d": [260]}
    | {"markov_head.markov_w1.weight": [260, 16], "markov_head.markov_w2.weight": [150, 16]}
    | {"confidence_head.proj.weight": [1, 80], "confidence_head.proj.bias": [1]},
    "eagle3": layer_shapes("midlayer", 128)
    | {"fc.weight": [64, 192], "lm_head.weight": [150, 64], "d2t": [150], "t2d": [260], "norm.weight": [64]}
    | {"midlayer.input_layernorm.weight": [64], "midlayer.hidden_norm.weight": [64]},
    "eagle1": layer_shapes("layers.0", 64) | {"fc.weight": [64, 128], "fc.bias": [64]},
    "medusa": medusa_shapes(1) | {"lm_head.weight": [260, 64]},
    "medusa-own": medusa_shapes(2) | {f"lm_heads.{k}.weight": [150, 64] for k in range(4)} | {"token_map": [150]},
}


@pytest.mark.parametrize("drafter", LAYOUTS)
def test_tensor_names_and_shapes(zoo, tmp_path, drafter):
    trainer, folder = zoo.trained("llama", drafter)
    trainer.method.export(folder, tmp_path, trainer.target.source)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == LAYOUTS[drafter]
    assert not tensors.get("fc.bias", torch.zeros(1)).any()


def test_eagle3_config_names_its_layers_for_each_engine(zoo):
    config = json.loads((zoo.trained("llama", "eagle3")[1] / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["model_type"] == "llama"
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 3]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    assert (config["draft_vocab_size"], config["head_dim"], config["max_position_embeddings"]) == (150, 32, 256)


@pytest.mark.parametrize(
    ("depth", "aux_layer_ids"), [(2, (1,)), (3, (1, 2)), (6, (1, 3, 5)), (7, (2, 5, 6)), (32, (2, 23, 31))]
)
def test_aux_layer_ids_are_valid_at_any_depth(depth, aux_layer_ids):
    settings = Settings(**tiny.defaults("method/eagle.yaml"))
    config = AutoConfig.for_model("llama")
    config.num_hidden_layers = depth
    assert choose_aux_layer_ids(settings, config) == aux_layer_ids
    settings.layers = [1, depth]
    with pytest.raises(UserError, match=f"from 1 to {depth - 1}"):
        choose_aux_layer_ids(settings, config)


def test_the_vocabulary_map_holds_offsets(zoo):
    example = Example(0, "train", "", [7, 7, 7, 9, 2, 5, 9, 5, 2, 4], [0, 0, 0] + [1] * 7, "length")
    assert likeliest_tokens(rank_tokens([example.input_ids[3:]], 260), 3).tolist() == [2, 5, 9]

    trainer, _ = tiny.make_trainer("eagle3", zoo.target("llama"), [example], method_options={"vocab_size": 3})
    assert trainer.module.d2t.tolist() == [2, 4, 7]
    assert trainer.module.t2d.nonzero().flatten().tolist() == [2, 5, 9]


def edit_config(folder, **changes):
    tiny.edit_json(folder / "config.json", **changes)
    return folder


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("llama", {"rope_parameters": tiny.LLAMA3 | {"rope_theta": 1e6}}),
        ("llama", {"rope_parameters": "drop", "rope_theta": 1e6, "rope_scaling": tiny.LLAMA3}),
        ("phi", {"rope_parameters": "drop", "rope_theta": 1e6, "partial_rotary_factor": 0.25}),
    ],
)
def test_old_and_new_readers_rebuild_the_trained_rope(tmp_path, family, layout):
    target = tiny.load(edit_config(tiny.make_model(tmp_path / "target", family), **layout))
    trainer, folder = tiny.train(tmp_path, "eagle3", target, tiny.answered(target, [[4, 5]], 6), steps=1)
    trained = trainer.module.rotary._frequencies.chunk(2)[1]
    if family == "llama":
        assert torch.equal(trained, target.model.model.rotary_emb.inv_freq)
    for dropped_keys in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        copy = edit_config(shutil.copytree(folder, tmp_path / dropped_keys[0]), **dict.fromkeys(dropped_keys, "drop"))
        config = AutoConfig.from_pretrained(copy)
        assert config.rope_parameters["rope_theta"] == 1e6
        assert torch.equal(LlamaRotaryEmbedding(config).inv_freq, trained)


def test_dynamic_rope_is_refused_and_plain_rope_is_offered(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    target = tiny.load(tiny.make_model(tmp_path, rope_parameters=rope))
    examples = tiny.answered(target, [[4, 5]], 6)
    config = tiny.make_trainer("eagle3", target, examples)[0].module.config
    assert config["rope_scaling"] is None
    with pytest.raises(UserError, match="not supported"):
        rotary_frequencies(config | {"rope_parameters": rope})


@pytest.mark.sample(2)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("target_rows", "draft_rows"), [(288, 320), (320, 288)])
def test_padding_may_differ_in_either_direction(tmp_path, target_rows, draft_rows, tied):
    target = tiny.load(tiny.make_model(tmp_path / "target", vocab_size=target_rows))
    draft = tiny.make_model(tmp_path / "draft", seed=1, vocab_size=draft_rows, tie_word_embeddings=tied)
    examples = tiny.answered(target, tiny.random_prompts(2, vocab=target_rows))
    trainer, folder = tiny.train(tmp_path, "distill", target, examples, draft, steps=2)
    trainer.method.export(folder, tmp_path / "export", target.source)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").lm_head.weight.shape[0] == target_rows
    for drafter in (draft, folder, tmp_path / "export", tmp_path / "export" / "adapter"):
        decoder = SpeculativeDecoder.from_pretrained(tmp_path / "target", drafter, device="cpu")
        assert decoder.generate(examples[0].prompt_ids, 24, stop_token_ids=()).token_ids == examples[0].input_ids[-24:]
        assert len(decoder.generate(examples[0].prompt_ids, 9, temperature=1.0, stop_token_ids=()).token_ids) == 9


def test_swapped_tokens_are_refused_by_name(zoo, tmp_path):
    draft = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(swap=True))
    with pytest.raises(UserError, match=r"id 40 is 'F' in the target .* and 'G' in the draft"):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), draft)


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_are_learnt_and_exported(zoo, tmp_path, tied):
    target = zoo.target("adapter")
    draft = tiny.make_model(tmp_path / "draft", seed=1, tie_word_embeddings=tied)
    trainer, folder = tiny.train(tmp_path, "distill", target, zoo.rows("adapter"), draft, steps=5)
    trainer.method.export(folder, tmp_path / "export", target.source)

    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    base = AutoModelForCausalLM.from_pretrained(draft)
    assert AutoTokenizer.from_pretrained(tmp_path / "export").convert_tokens_to_ids("<|reply|>") == 261
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        new = merged.get_parameter(name)
        old = base.get_parameter(name)
        assert torch.equal(new[:260], old)
        assert not torch.allclose(new[261], old.mean(0), atol=1e-3)
    ids = torch.tensor([zoo.rows("adapter")[0].input_ids])
    torch.testing.assert_close(merged(ids).logits, trainer.module.adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_export_takes_the_targets_stop_tokens_from_untidy_configs(zoo, tmp_path):
    folder = tiny.make_model(tmp_path / "target")
    draft = tiny.make_model(tmp_path / "draft", seed=1)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[9, 2], pad_token_id=-1)
    tiny.edit_json(draft / "generation_config.json", do_sample=False, temperature=0.6)
    target = tiny.load(folder)
    trainer, checkpoint = tiny.train(tmp_path, "distill", target, zoo.rows("llama"), draft, steps=1)
    trainer.method.export(checkpoint, tmp_path / "export", target.source)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert merged.generation_config.eos_token_id == merged.config.eos_token_id == [2, 9]


def test_the_exported_adapter_and_merged_model_agree_in_their_own_libraries(zoo, tmp_path):
    trainer, folder = zoo.trained("llama", "distill")
    trainer.method.export(folder, tmp_path, trainer.target.source)

    ids = torch.tensor([zoo.rows("llama")[0].input_ids])
    base = AutoModelForCausalLM.from_pretrained(zoo.draft("llama"))
    untrained = base(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    adapted = PeftModel.from_pretrained(base, str(tmp_path / "adapter"))
    torch.testing.assert_close(merged, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged, untrained, atol=0.1)
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].lora_alpha) == (16, 32)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_a_missing_tensor_is_an_error(zoo, tmp_path, drafter):
    folder = shutil.copytree(zoo.trained("llama", drafter)[1], tmp_path / "copy")
    (path,) = folder.glob("*.safetensors")
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(UserError, match="missing"):
        StoredDrafter.open(folder).load(zoo.target("llama"))


@pytest.mark.parametrize("drafter", ["medusa", "eagle3", "dspark"])
def test_another_target_is_a_warning_or_an_error(zoo, tmp_path, drafter, caplog):
    stored = StoredDrafter.open(zoo.trained("llama", drafter)[1])
    stored.load(tiny.load(shutil.copytree(zoo.folder("llama"), tmp_path / "moved")))
    assert "other weights" not in caplog.text
    stored.load(tiny.load(tiny.make_model(tmp_path / "retrained", seed=8)))
    assert "other weights" in caplog.text
    with pytest.raises(UserError, match="trained for a target with"):
        stored.load(tiny.load(tiny.make_model(tmp_path / "narrow", hidden_size=32)))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "specalign.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="Upgrade specalign"):
        StoredDrafter.open(tmp_path)

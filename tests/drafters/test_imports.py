"""Published drafters, and training that starts from a stored one.

The layouts are rebuilt here from their trainers' source. test_speculators.py has drafters that a trainer saved.
"""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign import SpeculativeDecoder, UserError
from specalign.drafters.formats.portable import write_portable
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation import trial

AUX_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
OLD_CONFIG = SIZES | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
OLD_CONFIG |= {"vocab_size": 260, "max_position_embeddings": 32, "torch_dtype": "float16", "rms_norm_eps": 1e-6}
EAGLE3 = OLD_CONFIG | {"draft_vocab_size": 150}


def publish(folder, config, tensors, file="model.safetensors"):
    """Writes a folder as another trainer would, with no specalign manifest."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save = save_file if file.endswith("safetensors") else torch.save
    save(tensors, folder / file)
    return folder


def trained_weights(zoo, drafter):
    return load_file(zoo.trained("llama", drafter)[1] / "model.safetensors")


def draft_logits(zoo, folder):
    """Returns the logits of the drafter in `folder`, for two drafts of three tokens along a fixed text."""
    target = zoo.target("llama")
    proposer = StoredDrafter.open(folder).load(target)
    return tiny.forced_logits(proposer, target, zoo.rows("llama")[0].input_ids, [9, 12], 3)


@pytest.fixture
def command(zoo, tmp_path):
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", "generate.max_new_tokens=8"]
    common += [f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 10)}", "eval.max_new_tokens=8"]
    return lambda *more: tiny.command(*common, *more)


def test_an_original_eagle1_drafter_is_read_from_its_pickle(zoo, tmp_path):
    tensors = trained_weights(zoo, "eagle1") | {"embed_tokens.weight": zoo.target("llama").head.embedding_weight.half()}
    folder = publish(tmp_path / "published", OLD_CONFIG, tensors, "pytorch_model.bin")
    assert torch.equal(draft_logits(zoo, folder), draft_logits(zoo, zoo.trained("llama", "eagle1")[1]))
    ((config, _),) = StoredDrafter.open(folder).interpretations(zoo.target("llama"))
    assert config["max_position_embeddings"] == 256 and "has_own_embedding" not in config


def test_the_vocabulary_mask_may_be_left_out(zoo, tmp_path):
    tensors = {name: tensor for name, tensor in trained_weights(zoo, "eagle3").items() if name != "t2d"}
    folder = publish(tmp_path / "published", EAGLE3 | {AUX_LAYER_IDS: [1, 2, 3]}, tensors)
    assert torch.equal(draft_logits(zoo, folder), draft_logits(zoo, zoo.trained("llama", "eagle3")[1]))


def test_deepspec_counts_layer_outputs(zoo, tmp_path):
    config = EAGLE3 | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 2]}
    folder = publish(tmp_path / "published", config, trained_weights(zoo, "eagle3"))
    assert torch.equal(draft_logits(zoo, folder), draft_logits(zoo, zoo.trained("llama", "eagle3")[1]))


def test_a_config_without_layer_ids_gets_the_usual_three(tmp_path):
    target = tiny.load(tiny.make_model(tmp_path / "target", num_hidden_layers=8))
    _, checkpoint = tiny.train(tmp_path, "eagle3", target, tiny.answered(target, [[4, 5]], 6), steps=1)
    folder = publish(tmp_path / "published", EAGLE3, load_file(checkpoint / "model.safetensors"), "pytorch_model.bin")
    assert StoredDrafter.open(folder).load(target).aux_layer_ids == (2, 4, 5)


@pytest.mark.parametrize("nested", [[0, 1, 2], [1, 2, 3]], ids=["outputs", "inputs"])
def test_import_measures_what_nested_layer_ids_count(tmp_path, nested, caplog):
    target = tiny.load(tiny.make_model(tmp_path / "target", num_hidden_layers=5))
    prompts = [tiny.chat_prompt(target, text) for text in trial.PROMPTS]
    _, checkpoint = tiny.train(
        tmp_path,
        "eagle3",
        target,
        tiny.answered(target, prompts, trial.NUM_TOKENS),
        method_options={"layers": [1, 2, 3]},
    )
    folder = publish(
        tmp_path / "published",
        EAGLE3 | {"eagle_config": {AUX_LAYER_IDS: nested}},
        load_file(checkpoint / "model.safetensors"),
    )
    tiny.command(
        f"run_dir={tmp_path}/run", f"target.model={tmp_path}/target", "stage=import", f"imported.model={folder}"
    )
    assert StoredDrafter.open(tmp_path / "run/checkpoints/imported/step-0").config[AUX_LAYER_IDS] == [1, 2, 3]
    assert "almost none" not in caplog.text


@pytest.mark.parametrize(
    ("drafter", "layout"), [("medusa", "original"), ("medusa-own", "original"), ("medusa-own", "vllm")]
)
def test_medusas_other_layouts_decode_alike(zoo, tmp_path, drafter, layout):
    trainer, checkpoint = zoo.trained("llama", drafter)
    export = tiny.export(trainer, checkpoint, tmp_path / "export")
    prompt = zoo.rows("llama")[0].prompt_ids
    if layout == "original":
        tensors = load_file(export / layout / "medusa_lm_head.safetensors")
        depth = 2 if drafter == "medusa-own" else 1
        assert tensors["3.0.linear.bias"].shape == (64,) and tensors[f"3.{depth}.weight"].shape == (260, 64)
        layout = publish(export / "pickled", {"medusa_num_heads": 2}, tensors, "medusa_lm_head.pt")

    def decode(folder):
        return SpeculativeDecoder.from_pretrained(zoo.folder("llama"), folder, 4, device="cpu").generate(prompt, 24)

    expected = decode(export)
    result = decode(export / layout)
    assert result.token_ids == expected.token_ids
    assert result.accepted_length == expected.accepted_length
    assert expected.accepted_length > 2


@pytest.mark.parametrize("shape", [3, "tree:10x3"])
def test_every_published_feature_leaves_the_output_exact(zoo, tmp_path, recorded, shape):
    target = zoo.target("llama")
    examples = zoo.rows("llama")
    stored = StoredDrafter.open(
        tiny.with_published_features(zoo.trained("llama", "eagle3")[1], tmp_path / "published", 40)
    )
    write_portable(tmp_path / "start", *stored.interpretations(target)[0])
    _, folder = tiny.train(tmp_path, "eagle3", target, examples, start=tmp_path / "start")
    # The answer runs on past the window, and the second decoder takes the GPU's path.
    expected = tiny.reference_answer(zoo.reference("llama"), examples[0].prompt_ids, 60)
    results = []
    for kernels in ({}, {"layer_kernel": "compiled", "linear_kernel": "stock"}):
        decoder = SpeculativeDecoder.from_pretrained(zoo.folder("llama"), folder, shape, device="cpu", **kernels)
        results.append(decoder.generate(examples[0].prompt_ids, 60))
    assert [result.token_ids for result in results] == [expected, expected]
    assert results[0].accepted_length == results[1].accepted_length > 1.2


class Payload:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_would_run_code_is_refused(zoo, tmp_path):
    tensors = trained_weights(zoo, "eagle1") | {"extra": Payload(tmp_path / "ran")}
    with pytest.raises(UserError, match="could run code"):
        draft_logits(zoo, publish(tmp_path / "published", OLD_CONFIG, tensors, "pytorch_model.bin"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"num_hidden_layers": 2}, {}, "has 2 layers"),
        ({"attention_bias": True}, {}, "biases in its layer"),
        ({AUX_LAYER_IDS: [2, 16, 29]}, {}, "must ascend from 1 to 3"),
        ({"hidden_size": 32}, {}, "trained for a target with"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, {}, "RoPE is not supported"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "only the target's final state"),
        ({"speculators_model_type": "peagle"}, {}, "of the kind peagle"),
        ({}, {"d2t": torch.zeros(150, dtype=torch.long)}, "vocabulary map"),
        ({}, {"mask_hidden": torch.ones(3)}, "extra or misshapen tensors: mask_hidden"),
    ],
)
def test_what_cannot_be_imported_is_named(zoo, tmp_path, command, config, tensors, message):
    folder = publish(
        tmp_path / "published", EAGLE3 | {AUX_LAYER_IDS: [1, 2, 3]} | config, trained_weights(zoo, "eagle3") | tensors
    )
    with pytest.raises(UserError, match=message):
        command("stage=import", f"imported.model={folder}")
    assert not list(tmp_path.glob("run/checkpoints/*/*"))


@pytest.mark.slow
def test_an_import_is_evaluated_converted_and_trained_on(zoo, tmp_path, command, caplog):
    folder = tiny.with_published_features(zoo.trained("llama", "eagle3")[1], tmp_path / "published", 60)
    run = tmp_path / "run"
    importing = ["stage=import", f"imported.model={folder}"]
    for engine, ignored in {"sglang": "norm_before_residual", "llamacpp": "fc_norm and norm_output"}.items():
        with pytest.raises(UserError, match=f"would ignore {ignored}"):
            command(*importing, f"serve={engine}")
    command(*importing, "serve=vllm")
    command(*importing)
    assert "already holds" in caplog.text
    command("stage=evaluate", f"eval.path={tiny.write_prompts(tmp_path / 'eval.jsonl', 2, 'Riddle')}")
    assert runs.report(run)["results"][-1]["name"] == "imported" and not (run / "corpus").exists()
    command("stage=export")
    export = run / "export" / "imported"
    assert torch.equal(draft_logits(zoo, export / "speculators"), draft_logits(zoo, folder))
    assert runs.card_command(export, "vLLM") and not runs.card_command(export, "SGLang")

    with pytest.raises(UserError, match="stage=import first"):
        command("stage=eagle", f"train.warm_start={folder}")
    training = ["stage=eagle", f"train.warm_start={export}", "train.max_steps=2"]
    with pytest.raises(UserError, match="would ignore norm_before_residual"):
        command(*training, "serve=sglang")
    command(*training)
    trained = load_file(run / "checkpoints/eagle/step-2/model.safetensors")
    start = load_file(export / "model.safetensors")
    assert {name for name in start if torch.equal(trained[name], start[name])} == {"embed_tokens.weight"}
    # The vocabulary has gained this corpus's tokens, and the head keeps its earlier rows.
    assert torch.equal(trained["lm_head.weight"][start["t2d"][trained["t2d"]]], start["lm_head.weight"])
    with pytest.raises(UserError, match=r"the start .*: changed"):
        command("stage=eagle", "train.max_steps=2", "eagle.vocab_size=150")
    with pytest.raises(UserError, match="was eagle, now import"):
        command(*importing, "name=eagle")
    with pytest.raises(UserError, match="of another target"):
        command(*importing, f"target.model={zoo.folder('qwen2')}")
    with pytest.raises(UserError, match="one of its checkpoints"):
        command("stage=eagle", f"train.warm_start={run}/checkpoints/eagle/step-2", "overwrite=true")
    with pytest.raises(UserError, match="this command trains medusa"):
        command("stage=medusa", f"train.warm_start={export}")


def test_a_plain_language_model_cannot_be_imported(zoo, command):
    with pytest.raises(UserError, match=r"give it as draft\.model"):
        command("stage=import", f"imported.model={zoo.draft('llama')}")


@pytest.mark.parametrize(("family", "drafter"), [*(("llama", name) for name in tiny.DRAFTERS), ("adapter", "distill")])
def test_a_warm_start_on_other_data_begins_where_the_checkpoint_ended(zoo, tmp_path, family, drafter):
    earlier, folder = zoo.trained(family, drafter)
    target = zoo.target(family)
    other_examples = tiny.answered(target, tiny.random_prompts(3, seed=5))
    # The warm start's weights must override these.
    other_sizes = {
        "distill": {"rank": 2},
        "medusa": {"num_heads": 1, "vocab_size": 9},
        "eagle": {"vocab_size": 9},
        "dspark": {"vocab_size": 9, "block_size": 2},
    }
    options = {
        "method_options": other_sizes[earlier.method.name],
        "start": tiny.export(earlier, folder, tmp_path / "export"),
    }
    trainer, _ = tiny.make_trainer(drafter, target, other_examples, zoo.draft(family), **options)

    before = earlier.validate(zoo.rows(family), 3)
    after = trainer.validate(zoo.rows(family), 3)
    assert after.accepted_length == before.accepted_length > 1.2
    assert after.loss == pytest.approx(before.loss, rel=1e-4)


def test_a_warm_start_for_another_target_or_draft_is_refused(zoo, tmp_path):
    narrow = tiny.load(tiny.make_model(tmp_path / "narrow", hidden_size=32))
    messages = {"eagle3": "a target with", "medusa": "a target with", "distill": "is an adapter for"}
    for drafter, message in messages.items():
        with pytest.raises(UserError, match=message):
            tiny.make_trainer(drafter, narrow, [], tmp_path / "narrow", start=zoo.trained("llama", drafter)[1])


def test_pickles_are_downloaded_only_for_a_drafter_that_has_nothing_else(zoo, tmp_path, monkeypatch):
    publish(tmp_path / "old", OLD_CONFIG, trained_weights(zoo, "eagle1"), "pytorch_model.bin")
    shutil.copy(tmp_path / "old" / "pytorch_model.bin", shutil.copytree(zoo.draft("llama"), tmp_path / "model"))
    tiny.mock_hub(monkeypatch, tmp_path, tmp_path)
    assert [StoredDrafter.find(name).method for name in ("org/old", "org/model")] == ["eagle", "distill"]
    assert [path.parent.name for path in tmp_path.glob("cache/*/*/*.bin")] == ["old"]

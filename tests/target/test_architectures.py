"""Tests targets whose configs are unlike Llama's, and the script that writes the compatibility table."""

import json
import shutil

import architectures
import compatibility
import pytest
import runs
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.drafters.common import layer_config
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.engines.support import Supported, Unsupported
from specalign.export import check
from specalign.target import quantisation
from specalign.target.layer_kinds import require_rewindable
from specalign.target.layerless import LayerlessTarget
from specalign.target.placement import Placement, stored_dtype
from specalign.target.sizes import weight_bytes
from specalign.target.source import ModelSource

IN_CI = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "mistral3", "qwen3_vl", "gemma4", "deepseek_v32"]
SHORT = ["generate.max_new_tokens=4", "data.max_rows=6", "train.max_steps=4", "train.num_checkpoints=2"]
# Like GLM-4.5's, these heads do not divide the width.
UNEVEN_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.exhaustive) for name in architectures.ARCHITECTURES],
)
def test_the_table_says_what_an_architecture_does(tmp_path, model_type):
    row = compatibility.try_architecture(model_type, tmp_path)
    all_but_vllm = str(row).rsplit("|", 2)[0]
    assert all_but_vllm in compatibility.PAGE.read_text()


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("rwkv", "outside transformers' cache"),
        ("xlstm", "outside transformers' cache"),
        ("deepseek_v32", "has indexed_attention layers"),
        ("t5", "not a decoder-only"),
        ("vit", "not a decoder-only"),
    ],
)
def test_what_cannot_be_rolled_back_is_refused_from_its_config(model_type, reason):
    with pytest.raises(UserError, match=reason):
        require_rewindable(model_type, AutoConfig.for_model(model_type))


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "mistral3", "qwen3_vl", "gemma4", "nemotron_h", "deepseek_v32"])
@torch.no_grad()
def test_the_head_loads_without_layers_as_vllm_needs(tmp_path, model_type):
    source = ModelSource.find(str(architectures.make_model(tmp_path, model_type)))
    layerless = LayerlessTarget.load(source, Placement.choose(source, "cpu"))

    reference = architectures.load_reference(tmp_path)
    outputs = []
    reference.get_decoder().layers[-1].register_forward_hook(lambda *args: outputs.append(args[-1]))
    expected = reference(input_ids=torch.tensor([[5, 6, 7]])).logits
    last_output = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    torch.testing.assert_close(layerless.head.logits(layerless.final_states(last_output)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_drafter_gets_heads_that_divide_its_width(tmp_path, caplog, is_grouped):
    target = tiny.make_model(tmp_path / "target", "qwen3", **UNEVEN_HEADS)
    for stage in ("eagle", "export"):
        settings = [f"stage={stage}", f"eagle.grouped_attention={is_grouped}", *SHORT]
        tiny.command(f"run_dir={tmp_path}/run", f"target.model={target}", *settings)

    config = AutoConfig.from_pretrained(tmp_path / "run/export/eagle")
    assert (config.num_attention_heads, config.num_key_value_heads) == (4, 2 if is_grouped else 4)
    assert "eagle has 4 heads of size 16, since" in caplog.text


def test_a_released_drafter_with_uneven_heads_resumes_and_is_kept_from_engines(tmp_path, monkeypatch):
    target = tiny.make_model(tmp_path / "target", "qwen3", **UNEVEN_HEADS)
    run = tmp_path / "run"
    settings = [f"run_dir={run}", f"target.model={target}", *SHORT]
    chosen_sizes = layer_config.chosen_sizes
    with monkeypatch.context() as patch:
        as_released = {"num_attention_heads": 6, "num_key_value_heads": 6}
        patch.setattr(layer_config, "chosen_sizes", lambda *args: chosen_sizes(*args) | as_released)
        tiny.command(*settings, "stage=eagle")
    expected = runs.weights(run)

    shutil.rmtree(run / "checkpoints/eagle/step-4")
    tiny.command(*settings, "stage=eagle")
    torch.testing.assert_close(runs.weights(run), expected, rtol=0, atol=0)

    tiny.command(*settings, "stage=export")
    export = run / "export/eagle"
    assert "heads do not divide its width" in (export / "README.md").read_text()

    monkeypatch.setattr(StoredDrafter, "engine_support", lambda *_: {"vllm": Supported("eagle3")})
    with pytest.raises(UserError, match="Engines could not read the config"):
        check.check(ModelSource.find(str(target)), run / "checkpoints/eagle/step-4", [export])


@pytest.mark.parametrize(
    ("model_type", "said"),
    [("gemma4_text", "proportional RoPE"), ("deepseek_v3", "yarn RoPE"), ("qwen3_5_text", "partial or multi-axis")],
)
def test_a_drafter_picks_a_rope_of_its_own_and_says_so(tmp_path, caplog, model_type, said):
    target = tiny.load(architectures.make_model(tmp_path, model_type))
    examples = tiny.answered(target, [[4, 5]], 6)
    for drafter in ("eagle3", "dspark"):
        trainer, _ = tiny.make_trainer(drafter, target, examples)
        assert trainer.module.config["rope_parameters"].keys() == {"rope_type", "rope_theta"}
    assert caplog.text.count(said) == 2


@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen3_5_moe", "mistral3", "mamba2"])
def test_the_plan_needs_no_weights(tmp_path, capsys, model_type):
    target = architectures.make_model(tmp_path / "target", model_type)
    (target / "model.safetensors").unlink()
    tiny.command(f"run_dir={tmp_path}/run", f"target.model={target}", "stage=plan", "plan.gpus=1")
    assert ("mtp" in capsys.readouterr().out) == (model_type == "qwen3_5_moe")


@pytest.mark.parametrize(
    ("model_type", "method", "options", "engine", "expected"),
    [
        ("qwen2", "dspark", {}, "sglang", "cannot read the inner layers"),
        ("gemma3", "dspark", {}, "sglang", "cannot read the inner layers"),
        ("gemma4", "dspark", {}, "sglang", "would scale Gemma's embedding"),
        ("gemma4", "dspark", {"variant": "dflash"}, "sglang", ()),
        ("qwen2", "eagle", {}, "sglang", ()),
        ("deepseek_v3", "eagle", {"layers": [1, 2, 3]}, "sglang", "would read other layers"),
        ("deepseek_v3", "eagle", {"layers": [2, 3]}, "sglang", ()),
        ("gemma3", "eagle", {}, "vllm", ("--model-impl", "transformers")),
        ("glm4_moe", "eagle", {}, "vllm", ("--model-impl", "transformers")),
        ("qwen3_5", "eagle", {}, "vllm", ()),
        *[(name, "eagle", {}, "llamacpp", "cannot read") for name in ("llama4_text", "glm4_moe", "deepseek_v3")],
        ("granite", "eagle", {}, "llamacpp", ()),
        ("llama", "dspark", {}, "llamacpp", ()),
    ],
)
def test_an_engines_support_follows_its_source(tmp_path, model_type, method, options, engine, expected):
    architectures.make_config(model_type).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    target = ModelSource.find(str(tmp_path), with_weights=False)

    settings = tiny.settings_class(method)(**tiny.defaults(f"method/{method}.yaml") | options)
    support = get_method(method).engine_support(get_method(method).planned_config(settings, target), target)[engine]
    if isinstance(expected, str):
        assert isinstance(support, Unsupported) and expected in support.reason
    else:
        assert support.flags == expected and "not been checked" not in support.note


def test_a_config_with_no_dtype_has_that_of_its_files(tmp_path):
    architectures.make_model(tmp_path, "gpt_oss", dtype=torch.bfloat16)
    tiny.edit_json(tmp_path / "config.json", dtype="drop")
    assert stored_dtype(ModelSource.find(str(tmp_path))) is torch.bfloat16


def with_quantisation(folder, **settings):
    architectures.make_config("gpt_oss").save_pretrained(folder)
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return ModelSource.find(str(folder), with_weights=False)


@pytest.mark.parametrize(
    ("method", "device", "has_kernels", "is_dequantised"),
    [
        ("mxfp4", "cuda", True, False),
        ("mxfp4", "cuda", False, True),
        ("fp8", "cpu", True, True),
        ("fp8", "cuda", True, False),
        ("compressed-tensors", "cuda", True, True),
        ("awq", "cuda", False, False),
    ],
)
def test_memory_allows_for_dequantising(tmp_path, monkeypatch, method, device, has_kernels, is_dequantised):
    monkeypatch.setattr(quantisation, "is_kernels_available", lambda: has_kernels)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    source = with_quantisation(tmp_path, quant_method=method)
    loaded = weight_bytes(source, torch.bfloat16, loaded_on=torch.device(device))
    assert (loaded > 1.3 * weight_bytes(source, torch.bfloat16)) == is_dequantised


def test_a_download_fetches_the_kernels_of_a_quantised_target(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(quantisation, "is_kernels_available", lambda: True)
    monkeypatch.setattr(
        quantisation, "snapshot_download", lambda name, **keys: fetched.append((name, keys["revision"]))
    )
    target = tiny.make_model(tmp_path / "target")
    tiny.edit_json(target / "config.json", quantization_config={"quant_method": "mxfp4"})

    tiny.command(f"run_dir={tmp_path}/run", f"target.model={target}", "stage=download")
    assert ("kernels-community/gpt-oss-triton-kernels", "v1") in fetched


def test_a_compressed_tensors_target_runs_on_a_cpu(zoo, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = AutoModelForCausalLM.from_pretrained(zoo.folder("qwen3"))
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    scheme = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    apply_quantization_config(model, QuantizationConfig(**scheme))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.data.unflatten(1, (-1, 32)).abs().amax(-1) / 7

    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "pack-quantized"

    expected = tiny.reference_answer(AutoModelForCausalLM.from_pretrained(tmp_path), [5, 6, 7], 12)
    decoder = SpeculativeDecoder.from_pretrained(tmp_path, "layers:3", draft_shape=2, device="cpu")
    assert decoder.generate([5, 6, 7], max_new_tokens=12).token_ids == expected


@pytest.mark.parametrize("model_type", ["qwen3_5", "mistral3"])
def test_a_draft_model_is_made_from_the_target_and_distilled(tmp_path, model_type):
    target = architectures.make_model(tmp_path / "target", model_type)
    settings = ["methods=[distill]", "draft.num_layers=2", "distill.on_policy_fraction=0.5", "eval.max_new_tokens=6"]
    tiny.command(f"run_dir={tmp_path}/run", f"target.model={target}", *settings, *SHORT)

    decoder = SpeculativeDecoder.from_pretrained(target, tmp_path / "run/export/distill", draft_shape=2, device="cpu")
    expected = tiny.reference_answer(architectures.load_reference(target), [5, 6, 7], 12)
    assert decoder.generate([5, 6, 7], max_new_tokens=12).token_ids == expected

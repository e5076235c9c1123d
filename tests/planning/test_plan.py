"""Checks stage=plan, the disk check, and stage=download."""

import json
import re
import shutil

import pytest
import tiny
from transformers import LlamaConfig

from specalign import UserError
from specalign.drafters.registry import get_method, settings_class
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource

SHARDED = [
    "target.engine=transformers",
    "target.shard=true",
    "serve=specalign",
    "plan.gpus=8",
    "generate.batch_size=16",
    "eval.max_loaded=4",
]


def config_only(folder, width, inner, depth, num_heads):
    """Writes a Llama's config and a tokenizer, with no weights."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": 128256}
    options = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    LlamaConfig(**sizes, **options, num_attention_heads=num_heads).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """Runs stage=plan for the shapes of Llama 70B and 1B, with 200 prompts of about 1,000 tokens."""
    monkeypatch.setattr("specalign.planning.disk.free_bytes", lambda _: 1e12)
    target = config_only(tmp_path / "70b", 8192, 28672, 80, 64)
    draft = config_only(tmp_path / "1b", 2048, 8192, 16, 32)
    data = tiny.write_prompts(tmp_path / "data.jsonl", 200, prefix="x" * 1000)

    def command(*settings, in_vllm=False):
        if not in_vllm:
            settings = [*SHARDED, *settings]
        models = [f"target.model={target}", f"draft.model={draft}", f"data.path={data}"]
        tiny.command("stage=plan", f"run_dir={tmp_path}/run", "preset=llama3.3-70b", *models, *settings)
        assert [path.name for path in (tmp_path / "run").iterdir()] == ["plan.json"]
        return capsys.readouterr().out

    return command


def gigabytes(printed, label):
    return float(re.search(rf"  {label} +([\d,.]+) GB", printed)[1].replace(",", ""))


def llama_70b_weight_bytes(num_ranks):
    """Counts the bf16 weights of one rank, which holds its share of the layers, the embedding and the head."""
    attention = 2 * 8192 * 8192 + 2 * 8192 * 1024  # query and output; key and value, with 8 heads of 128
    mlp = 3 * 8192 * 28672
    layers = 80 * (attention + mlp)
    embedding_and_head = 2 * 128256 * 8192
    return 2 * (layers / num_ranks + embedding_and_head)


def llama_70b_kv_cache_bytes(num_sequences, length):
    """Counts bf16 keys and values for 80 layers, each with 8 key heads of 128."""
    return num_sequences * length * 80 * 8 * 128 * 2 * 2


def test_the_70b_preset_leaves_the_layers_to_vllm_and_should_fit(plan):
    printed = plan(in_vllm=True)
    assert "4 x GPU" in printed and "is in vLLM, which needs 141.11 GB" in printed
    assert printed.endswith("It should fit.\n")
    assert 0 < gigabytes(printed, "loading") * 1e9 - 2 * 2 * 128256 * 8192 < 2e9


def test_a_sharded_70b_target_should_fit_eight_cards(plan):
    printed = plan()
    assert "70.55 billion weights, and is sharded" in printed
    assert printed.endswith("It should fit.\n")
    assert 141 / 8 < gigabytes(printed, "loading") < gigabytes(printed, "peak") < 72
    assert "204,800" in printed


def test_the_advice_makes_it_fit(plan):
    tight = [
        "generate.batch_size=256",
        "train.batch_size=16",
        "train.gradient_checkpointing=false",
        "target.shard=false",
    ]
    advice = re.search(r"It should with: (.*)", plan(*tight))[1].split()
    assert "target.shard=true" in advice
    assert plan(*tight, *advice).endswith("It should fit.\n")
    assert "Use more or larger GPUs" in plan("plan.gpus=1")

    # By arithmetic that does not use the estimate, the first batch size cannot fit and the advised one can.
    batch_size = int(dict(setting.split("=") for setting in advice)["generate.batch_size"])
    weights = llama_70b_weight_bytes(num_ranks=8)
    assert weights + llama_70b_kv_cache_bytes(num_sequences=200, length=1000 + 1024) > 80e9
    assert weights + llama_70b_kv_cache_bytes(num_sequences=batch_size, length=1000 + 1024) < 80e9


def test_the_planned_weights_follow_from_the_models_shape(plan):
    whole = gigabytes(plan("target.shard=false"), "loading") * 1e9
    sharded = gigabytes(plan(), "loading") * 1e9

    # The process takes some memory too, and a rank gathers whole layers of 1.7 GB to run them.
    assert 0 < whole - llama_70b_weight_bytes(num_ranks=1) < 2e9
    assert 1.7e9 < sharded - llama_70b_weight_bytes(num_ranks=8) < 6e9


@pytest.mark.parametrize("batch_size", [16, 64])
def test_the_planned_kv_cache_follows_from_the_models_shape(plan, batch_size):
    printed = plan(f"generate.batch_size={batch_size}")
    planned = (gigabytes(printed, "generate") - gigabytes(printed, "loading")) * 1e9

    # The rest is the cache's spare capacity, and the prompts that are being prefilled.
    kv_cache = llama_70b_kv_cache_bytes(num_sequences=batch_size, length=1000 + 1024)
    assert kv_cache < planned < 1.5 * kv_cache


def test_the_hidden_states_are_capped_by_the_free_disk(plan, monkeypatch):
    monkeypatch.setattr("specalign.planning.disk.free_bytes", lambda _: 71e9)
    printed = plan("methods=[eagle]", "corpus.feature_cache_gb=2000", "generate.max_new_tokens=3000")
    assert "the rest are recomputed" in printed and printed.endswith("It should fit.\n")
    assert 0 < gigabytes(printed, "hidden states") < 71 / 2 and gigabytes(printed, "total") < 71


@pytest.mark.parametrize("preset", ["llama3.1-8b", "qwen3-8b"])
def test_the_8b_presets_train_on_whole_rows_of_several_turns_and_fit(tmp_path, capsys, monkeypatch, preset):
    monkeypatch.setattr("specalign.planning.disk.free_bytes", lambda _: 1e12)
    target = config_only(tmp_path / "8b", 4096, 14336, 32, 32)
    draft = config_only(tmp_path / "1b", 2048, 8192, 16, 32)
    data = tiny.write_prompts(tmp_path / "data.jsonl", 20, prefix="x" * 3000)
    settings = [f"run_dir={tmp_path}/run", "stage=plan", f"preset={preset}", "plan.gpu=h100"]
    settings += [f"target.model={target}", f"draft.model={draft}", f"data.path={data}"]

    tiny.command(*settings)
    printed = capsys.readouterr().out
    assert "cuts them" not in printed and printed.endswith("It should fit.\n")
    tiny.command(*settings, "train.max_length=2048")
    assert "train.max_length cuts them at 2,048" in capsys.readouterr().out


def test_a_named_gpus_times_follow_from_its_data_sheet_and_are_labelled(plan, tmp_path):
    def figures(*settings):
        printed = plan("methods=[eagle]", *settings)
        assert "Time, estimated from" in printed and "GPU-hours" in printed
        return json.loads((tmp_path / "run/plan.json").read_text())

    h100 = figures("plan.gpu=h100")
    assert list(h100["seconds"]) == ["generate", "eagle", "evaluate", "export"] and not h100["is_measured"]
    assert h100["gpu_hours"]["eagle"] == pytest.approx(8 * h100["seconds"]["eagle"] / 3600)
    assert 1 < h100["break_even_accepted_length"]["eagle"] < 1.3

    # Three epochs of 168 rows of about 2,060 tokens, at two FLOPs a weight, cannot beat the cards' peak.
    at_peak = 3 * 168 * 2060 * 2 * 69.5e9 / (8 * 989e12)
    assert at_peak < h100["hidden_states"]["recompute_seconds"] < 3 * at_peak
    a100 = figures("plan.gpu=a100")
    ratio = a100["hidden_states"]["recompute_seconds"] / h100["hidden_states"]["recompute_seconds"]
    assert ratio == pytest.approx(989 / 312)

    stored = figures("plan.gpu=h100", "corpus.feature_cache_gb=100")
    saved = h100["seconds"]["eagle"] - stored["seconds"]["eagle"]
    assert saved == pytest.approx(h100["hidden_states"]["recompute_seconds"])


@pytest.mark.parametrize("prompts", [[], ["data.synthetic_rows=4"]])
def test_on_this_machine_each_stage_is_tried_and_nothing_else_is_left(zoo, tmp_path, capsys, prompts):
    settings = [f"run_dir={tmp_path}/run", "stage=plan", f"target.model={zoo.folder('llama')}", "methods=[medusa]"]
    tiny.command(*settings, "generate.max_new_tokens=4", *prompts)

    figures = json.loads((tmp_path / "run/plan.json").read_text())
    assert figures["is_measured"] and "Time, from short trials on" in capsys.readouterr().out
    assert list(figures["seconds"]) == ["generate", "medusa", "evaluate", "export"]
    assert all(seconds > 0 for seconds in figures["seconds"].values())
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["plan.json"]


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_a_methods_memory_estimate_counts_the_real_weights(zoo, drafter):
    name, options = tiny.DRAFTERS[drafter]
    target = zoo.target("llama")
    trainer, _ = tiny.make_trainer(drafter, target, zoo.rows("llama"), zoo.draft("llama"))
    settings = settings_class(name)(**tiny.defaults(f"method/{name}.yaml") | options)
    memory_estimate = get_method(name).estimate_memory(
        settings, target.source, ModelSource.find(str(zoo.draft("llama")))
    )
    assert memory_estimate.trained == pytest.approx(sum(p.numel() for p in trainer.parameters.values()), rel=0.01)
    assert memory_estimate.held == pytest.approx(sum(p.numel() for p in trainer.module.parameters()), rel=0.01)


def test_a_run_that_cannot_fit_its_disk_stops_before_it_starts(zoo, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1_000_000))
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
    with pytest.raises(UserError, match=r"needs up to .* of disk"):
        tiny.command(f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}")
    assert not (tmp_path / "run").exists()


def test_a_downloaded_data_set_is_read_offline(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.load_dataset", lambda **_: ({"turns": [f"naïve {i}"]} for i in range(10**9)))
    settings = [
        f"run_dir={tmp_path}/run",
        f"target.model={zoo.folder('llama')}",
        "data.path=org/set",
        "data.max_rows=9",
    ]
    online = tiny.conversations("org/set", 9)
    tiny.command(*settings, "stage=download")
    monkeypatch.setattr("datasets.load_dataset", lambda **_: pytest.fail("the Hub was asked"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert tiny.conversations("org/set", 9) == online
    with pytest.raises(UserError, match="stage=download"):
        tiny.command(*settings, "stage=generate", "data.max_rows=10")

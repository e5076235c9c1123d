"""stage=plan, the disk check, and stage=download."""

import re
import shutil

import pytest
import tiny
from transformers import LlamaConfig

from specalign import UserError
from specalign.drafters.registry import get_method, settings_class
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource


def config_only(folder, width, inner, depth, num_heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": 128256}
    options = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    LlamaConfig(**sizes, **options, num_attention_heads=num_heads).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """For the shapes of Llama 70B and 1B, with prompts of about 1,000 tokens."""
    monkeypatch.setattr("specalign.stages.plan.free_bytes", lambda _: 1e12)
    target, draft = config_only(tmp_path / "70b", 8192, 28672, 80, 64), config_only(tmp_path / "1b", 2048, 8192, 16, 32)
    data = tiny.write_prompts(tmp_path / "data.jsonl", 200, prefix="x" * 1000)

    def command(*settings):
        models = [f"target.model={target}", f"draft.model={draft}", f"data.path={data}"]
        tiny.command("stage=plan", f"run_dir={tmp_path}/run", "preset=llama3.3-70b", *models, *settings)
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().out

    return command


def gigabytes(printed, label):
    return float(re.search(rf"  {label} +([\d,.]+) GB", printed)[1].replace(",", ""))


def test_the_70b_preset_should_fit_eight_cards(plan):
    printed = plan()
    assert "70.55 billion weights, and is sharded" in printed and printed.endswith("It should fit.\n")
    assert 141 / 8 < gigabytes(printed, "loading") < gigabytes(printed, "peak") < 72 and "204,800" in printed


def test_the_advice_makes_it_fit(plan):
    tight = [
        "generate.batch_size=256",
        "train.batch_size=16",
        "train.gradient_checkpointing=false",
        "target.shard=false",
    ]
    advice = re.search(r"It should with: (.*)", plan(*tight))[1].split()
    assert "target.shard=true" in advice and plan(*tight, *advice).endswith("It should fit.\n")
    assert "Use more or larger GPUs" in plan("plan.gpus=1")


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_a_footprint_counts_the_real_weights(zoo, drafter):
    (name, options), target = tiny.DRAFTERS[drafter], zoo.target("llama")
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

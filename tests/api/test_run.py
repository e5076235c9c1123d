"""Checks `specalign.run`."""

import json

import pytest
import runs
import tiny
from hydra import compose, initialize_config_dir

import specalign


@pytest.fixture
def settings(zoo, tmp_path):
    return {
        "run_dir": tmp_path / "a run, ${x}",
        "tracker": "none",
        "methods": ["medusa"],
        "target": {"model": zoo.folder("llama"), "device": "cpu"},
        "data.path": tiny.write_prompts(tmp_path / "data.jsonl", 8),
        "generate.max_new_tokens": 4,
        "train.max_steps": 2,
        "train.num_checkpoints": 1,
        "eval": {"max_new_tokens": 4, "shapes": ["chain:2"], "audit_tokens": 16, "top_k": None},
    }


def test_it_returns_the_report_of_a_sweep(settings):
    result = specalign.run(settings, sweep={"medusa.learning_rate": [1e-5, 0.01]})

    report = runs.report(settings["run_dir"])
    assert (result.run_dir, result.results, result.recommendation) == (
        settings["run_dir"],
        report["results"],
        report["recommendation"],
    )
    assert {row["name"] for row in result.results} == {
        "plain",
        "lookup",
        "medusa-learning_rate=1e-05",
        "medusa-learning_rate=0.01",
    }
    assert specalign.run(settings | {"stage": "export"}).results == []


def test_it_leaves_a_programs_own_hydra_alone(settings, tmp_path):
    (tmp_path / "config.yaml").write_text("theirs: 1\n")
    (tmp_path / "my.yaml").write_text("stage: plan\nplan: {gpu: l4}\n")
    with initialize_config_dir(str(tmp_path), version_base=None):
        result = specalign.run(settings, config_name=tmp_path / "my.yaml")
        assert compose("config").theirs == 1
    assert result.plan == json.loads((result.run_dir / "plan.json").read_text()) and "L4" in result.plan["basis"]


@pytest.mark.parametrize(
    ("changes", "sweep", "message"),
    [
        ({"train.epoch": 1}, None, "train.epoch"),
        ({"seed": object()}, None, "cannot be a object"),
        ({}, {"seed": 3}, "needs a list"),
        ({}, {"medusa.num_heads": [2, 0]}, "must be above 0"),
    ],
)
def test_a_mistake_raises_before_any_work(settings, changes, sweep, message):
    with pytest.raises(specalign.UserError, match=message):
        specalign.run(settings | changes, sweep=sweep)
    assert not settings["run_dir"].exists()

"""Checks a config and a preset of the user's own, and sweeps, through the real command line."""

import json
import logging
import sys

import pytest
import runs
import tiny

from specalign import UserError
from specalign.cli.compose import compose_command
from specalign.cli.main import main
from specalign.cli.own_files import OwnFiles
from specalign.config.remembered import remember


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs `main` in this process, from a folder with prompts and an empty config folder `mine`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("specalign"), name, getattr(logging.getLogger("specalign"), name))
    (tmp_path / "mine/preset").mkdir(parents=True)
    tiny.write_prompts(tmp_path / "data.jsonl", 8)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["specalign", *arguments])
        main()

    return run


def own_settings(zoo, max_new_tokens=3):
    return (
        f"run_dir: run\ntracker: none\ntarget: {{model: {zoo.folder('llama')}, device: cpu}}\n"
        f"data: {{path: data.jsonl}}\ngenerate: {{max_new_tokens: {max_new_tokens}}}\n"
    )


def remembered(tmp_path):
    return json.loads((tmp_path / "run/run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("flags", "defaults"),
    [
        ("--config-dir mine --config-name my", ""),
        ("--config-dir=mine --config-name=my.yaml", "defaults: [config, _self_]\n"),
        ("-cp mine -cn my", "defaults:\n  - config\n  - override hydra/help: specalign\n"),
        ("--config-name mine/my.yaml", ""),
    ],
)
def test_a_config_of_ones_own_is_used(cli, zoo, tmp_path, flags, defaults):
    (tmp_path / "mine/my.yaml").write_text(defaults + own_settings(zoo))
    cli(*flags.split(), "stage=generate", "data.max_rows=5")
    settings = remembered(tmp_path)
    assert (settings["target.model"], settings["preset"]) == (str(zoo.folder("llama")), None)
    assert (settings["generate.max_new_tokens"], settings["data.max_rows"]) == (3, 5)


@pytest.mark.parametrize("preset", ["preset: qwen3-8b\n", "defaults: [base, {override /preset: qwen3-8b}]\n"])
def test_own_config_wins_over_a_preset_and_the_run_and_loses_to_the_command_line(cli, tmp_path, preset):
    earlier = compose_command(["run_dir=run", "preset=qwen3-8b", "data.max_rows=7", "generate.top_k=5"])
    remember(earlier.config, earlier.preset)
    (tmp_path / "mine/base.yaml").write_text("generate: {top_k: 9}\n")
    (tmp_path / "mine/my.yaml").write_text(
        f"{preset}run_dir: run\nseed: 4\ndata: {{max_rows: 20000}}\ntrain: {{batch_size: 4}}\n"
    )

    config = compose_command(["seed=5"], OwnFiles.find("mine", "my")).config
    assert (config.target.model, config.data.max_rows, config.train.batch_size, config.seed) == (
        "Qwen/Qwen3-8B",
        20000,
        4,
        5,
    )
    assert config.generate.top_k == (9 if "base" in preset else 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no config"),
        ("a: [", "Cannot read"),
        ("- a\n", "must hold settings"),
        ("train: {epoch: 3}\n", "epoch"),
    ],
)
def test_a_bad_config_is_named(cli, tmp_path, content, message):
    if content:
        (tmp_path / "mine/my.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        cli("--config-dir", "mine", "--config-name", "my")


def test_an_edited_preset_of_ones_own(cli, zoo, tmp_path, capsys):
    preset = tmp_path / "mine/preset/mine.yaml"
    preset.write_text(f"# @package _global_\n{own_settings(zoo)}train: {{max_steps: 2}}\n")
    naming = ["--config-dir", "mine", "preset=mine", "stage=generate"]
    cli(*naming)

    preset.write_text(f"# @package _global_\n{own_settings(zoo, max_new_tokens=4)}")
    with pytest.raises(SystemExit):
        cli(*naming)
    assert "generate.max_new_tokens: was 3, now 4" in capsys.readouterr().err

    # A later command needs no --config-dir, and has the preset as it was.
    cli("run_dir=run", "stage=medusa", "tracker=none")
    assert "mine.yaml has changed" in capsys.readouterr().err
    assert runs.steps(tmp_path / "run", "medusa")[-1] == 2

    cli(*naming, "overwrite=true")
    assert remembered(tmp_path)["generate.max_new_tokens"] == 4


def test_a_stored_preset_cannot_run_code_or_redirect_a_key(tmp_path):
    risky = {"vllm.command": "x", "target.trust_remote_code": True, "eval.server.url": "http://x", "overwrite": True}
    stored = {
        "settings": {"preset": "theirs", "target.model": "a/b"},
        "preset": {"settings": risky | {"train.epochs": 7}},
    }
    (tmp_path / "run.json").write_text(json.dumps(stored | {"format_version": 1}))

    config = compose_command([f"run_dir={tmp_path}"]).config
    assert config.train.epochs == 7
    assert all(config.get(key) != value for key, value in risky.items())


def test_a_preset_without_its_header_says_what_it_needs(cli, tmp_path):
    (tmp_path / "mine/preset/bare.yaml").write_text("seed: 3\n")
    with pytest.raises(UserError, match="@package _global_"):
        compose_command(["preset=bare"], OwnFiles.find("mine", None))


def test_a_sweep_names_its_drafters_and_the_report_compares_them(cli, zoo, tmp_path, capsys):
    (tmp_path / "mine/my.yaml").write_text(own_settings(zoo, max_new_tokens=6))
    common = ["--config-name", "mine/my", "train.max_steps=2", "train.num_checkpoints=1"]
    cli(*common, "stage=medusa", "medusa.num_heads=2,3", "seed=0,1", "-m")
    cli(*common, "stage=evaluate", "eval.max_new_tokens=4", *tiny.SHORT_AUDIT)

    variants = runs.report(tmp_path / "run")["variants"]
    assert {variant["name"]: variant["settings"] for variant in variants} == {
        f"medusa-num_heads={heads}-seed={seed}": {"medusa.num_heads": heads, "seed": seed}
        for heads in (2, 3)
        for seed in (0, 1)
    }
    lengths = [variant["validation_accepted_length"] for variant in variants]
    assert lengths == sorted(lengths, reverse=True)
    assert "medusa.num_heads  seed" in capsys.readouterr().out
    assert "<th>medusa.num_heads</th>" in (tmp_path / "run/report.html").read_text()


def test_a_sweep_over_run_folders_keeps_the_methods_name(cli, zoo, tmp_path):
    (tmp_path / "mine/my.yaml").write_text(own_settings(zoo))
    cli("-m", "-cn", "mine/my", "stage=medusa", "train.max_steps=1,2", "run_dir=run-${train.max_steps}")
    assert [runs.steps(tmp_path / f"run-{steps}", "medusa")[-1] for steps in (1, 2)] == [1, 2]

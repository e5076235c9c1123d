"""Checks that a command ends by saying what now exists, and that the next command that it gives works."""

import shlex
import subprocess
import sys

import pytest
import runs
import tiny

from specalign.cli.compose import compose_command
from specalign.distributed.process_group import ProcessGroup
from specalign.stages.pipeline import run_pipeline

# A run folder does not remember these, and they keep the commands short.
SHORT = ["train.max_steps=2", "eval.max_new_tokens=4", "eval.max_rows=1", "eval.timed=false", *tiny.SHORT_AUDIT]
PROGRAM = ["python", "-m", "specalign"]


@pytest.fixture
def settings(zoo, tmp_path):
    data = tiny.write_prompts(tmp_path / "data.jsonl")
    models = [f"target.model={zoo.folder('llama')}", "target.device=cpu"]
    return [*models, f"data.path={data}", "generate.max_new_tokens=6", "methods=[medusa]", "tracker=none"]


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and returns the lines of its stdout."""

    def run(*overrides):
        composed = compose_command(overrides)
        run_pipeline(composed)
        return capsys.readouterr().out.splitlines()

    return run


def suggested_arguments(lines):
    words = shlex.split(lines[-1])
    assert words[:3] == PROGRAM
    return words[3:]


def test_the_command_after_generate_finishes_the_run(command, settings, tmp_path):
    run = tmp_path / "my run"
    lines = command(f"run_dir={run}", "stage=generate", *settings)
    assert lines[-3] == f"The corpus in {run}/corpus holds 24 answers."

    command(*suggested_arguments(lines), *SHORT)
    assert [path.name for path in (run / "export").iterdir()] == ["medusa"]


def test_the_commands_after_training_export_and_import(command, settings, tmp_path):
    run = tmp_path / "my run"
    lines = command(f"run_dir={run}", "stage=medusa", "name=heads", *settings, *SHORT)
    assert lines[-3] == f"The drafter heads is trained, and its checkpoints are in {run}/checkpoints/heads."
    command(*suggested_arguments(lines), *SHORT)
    assert {result["name"] for result in runs.report(run)["results"] if result["step"]} == {"heads"}

    lines = command(f"run_dir={run}", "stage=export", "tracker=none")
    assert lines[-3] == f"Exported to {run}/export: heads."
    card = run / "export" / "heads" / "README.md"
    assert shlex.split(lines[-1]) == ["cat", str(card)]
    assert card.exists()

    lines = command(f"run_dir={run}", "stage=import", f"imported.model={card.parent}", "tracker=none")
    assert f"imported as {run}/checkpoints/imported/step-0" in lines[-3]
    command(*suggested_arguments(lines), *SHORT)
    assert "imported" in {result["name"] for result in runs.report(run)["results"]}


def test_the_command_after_download_repeats_the_settings(command, settings, tmp_path):
    lines = command(f"run_dir={tmp_path}/run", "stage=download", *settings)
    expected = ["HF_HUB_OFFLINE=1", *PROGRAM, f"run_dir={tmp_path}/run", "stage=all", *settings]
    assert shlex.split(lines[-1]) == expected


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("'a,b (1)'", "a,b (1)"),
        ('"it\'s $HOME; é"', "it's $HOME; é"),
        ("'say \"x\"'", 'say "x"'),
        ("'007'", "007"),
        ("'null'", "null"),
        (r"'back\slash\\'", "back\\slash\\"),
    ],
)
def test_an_awkward_run_dir_survives_the_shell_and_hydra(command, settings, tmp_path, monkeypatch, given, folder):
    monkeypatch.chdir(tmp_path)
    lines = command(f"run_dir={given}", "stage=download", *settings)
    config = compose_command(shlex.split(lines[-1])[4:]).config
    assert config.run_dir == folder


def test_other_ranks_print_nothing(settings, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ProcessGroup, "on_main", lambda *_: None)
    composed = compose_command([f"run_dir={tmp_path}/run", "stage=download", *settings])
    run_pipeline(composed, ProcessGroup(rank=1, size=2))
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_closing_lines_come_after_the_log(settings, tmp_path):
    arguments = [f"run_dir={tmp_path}/run", "stage=generate", *settings, "tracker=wandb"]
    result = subprocess.run(
        [sys.executable, "-m", "specalign", *arguments],
        cwd=runs.ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "generate: 24 answers" in result.stdout
    assert suggested_arguments(result.stdout.splitlines())[:2] == [f"run_dir={tmp_path}/run", "stage=all"]

"""Checks that --help names only what exists, that --cfg job lists the rest, and that neither needs torch."""

import re
import subprocess
import sys
from dataclasses import asdict

import pytest
import runs
import yaml

from specalign import UserError
from specalign.cli.compose import compose_command
from specalign.config.stage_table import stage_table
from specalign.utils.nested import flatten


def run_without_torch(*arguments):
    code = "import sys; sys.modules['torch'] = None; from specalign.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=runs.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def help_text():
    return run_without_torch("--help")


@pytest.fixture(scope="module")
def all_keys(tmp_path_factory):
    config = compose_command([f"run_dir={tmp_path_factory.mktemp('run')}"]).config
    return set(flatten(asdict(config)))


def explained_settings(help_text):
    """Returns the `key=value` of each line that has one, followed by its explanation."""
    return re.findall(r"(?m)^  ([\w.]+=\S+)  +\S.*$", help_text)


def test_help_needs_no_torch(help_text):
    assert "Stages:" in help_text
    assert "unroll_steps" in help_text


def test_help_lists_every_stage_and_a_few_settings(help_text):
    settings = explained_settings(help_text)
    stages = [setting.removeprefix("stage=") for setting in settings if setting.startswith("stage=")]
    assert sorted(stages) == sorted(stage_table())
    assert 20 <= len(settings) - len(stages) <= 30

    assert len(help_text.splitlines()) < 60
    assert "docs/configuration.md" in help_text
    assert "--cfg job" in help_text


def test_help_names_only_keys_and_presets_that_exist(help_text, all_keys):
    named_keys = set(re.findall(r"([\w.]+)=", help_text)) - {"key", "preset"}
    assert len(named_keys) > 20
    assert named_keys - all_keys == set()

    (listed,) = re.findall(r"ready-made settings: (.*)", help_text)
    presets = [path.stem for path in (runs.ROOT / "conf" / "preset").glob("*.yaml")]
    assert sorted(re.split(", | or ", listed)) == sorted(presets)


def test_the_example_values_are_valid(help_text, tmp_path):
    settings = explained_settings(help_text.replace("=URL", "=http://127.0.0.1:8000/v1"))
    examples = [setting for setting in settings if not setting.startswith(("stage=", "run_dir="))]
    # No one stage takes both of these.
    for stage, left_out in [("import", "budget="), ("all", "imported.")]:
        settings = [setting for setting in examples if not setting.startswith(left_out)]
        compose_command([f"run_dir={tmp_path}", f"stage={stage}", *settings])


def test_cfg_job_lists_every_key(all_keys):
    printed = yaml.safe_load(run_without_torch("--cfg", "job"))
    assert set(flatten(printed)) == all_keys


def test_an_unknown_key_says_where_all_keys_are(tmp_path):
    with pytest.raises(UserError, match="--cfg job` prints all"):
        compose_command([f"run_dir={tmp_path}", "train.max_stepz=3"])

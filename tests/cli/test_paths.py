"""Checks that a path is taken as the shell hands it over."""

import shlex
import sys

import pytest
import runs
import tiny

from specalign import UserError
from specalign.cli.arguments import for_hydra
from specalign.cli.compose import compose_command
from specalign.utils.command_line import command_line

NAMES = [
    "prompts (1).jsonl",
    "[a]",
    "[a] b",
    "été",
    "it's",
    'say "a"',
    "a,b",
    "a=b",
    "{a}",
    "007",
    "a\\",
    "x(1)",
    "#1&;",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_read_back_whether_or_not_it_exists(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert compose_command([f"run_dir={name}"]).config.run_dir == name
    (tmp_path / name).touch()
    assert compose_command([f"data.path={name}"]).config.data.path == name
    once = for_hydra([f"run_dir={name}"])
    assert for_hydra(once) == once


def test_home_quotes_and_interpolations(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for given, expected in [
        ("~/a b", f"{tmp_path}/a b"),
        ("'a b'", "a b"),
        ("runs/${seed}", "runs/3"),
        ("é ${seed}", "é 3"),
        ("a\\${b}", "a${b}"),
    ]:
        assert compose_command([f"run_dir={given}", "seed=3"]).config.run_dir == expected
    with pytest.raises(UserError, match="Interpolation key 'b' not found"):
        compose_command(["run_dir=a${b}"])


def test_a_sweep_stays_a_sweep():
    swept = for_hydra(["-m", "name=a,b", "data.path=a (1).csv,é.csv", "seed=range(3)"], is_sweep=True)
    assert swept == ["-m", "name=a,b", 'data.path="a (1).csv","é.csv"', "seed=range(3)"]
    swept = for_hydra(["run_dir=1.10,2", "++data.path='a,b',p (1)", "name=choice(a,b)"], is_sweep=True)
    assert swept == ['run_dir="1.10",2', "++data.path='a,b',\"p (1)\"", "name=choice(a,b)"]


def test_a_switch_may_be_any_text():
    config = compose_command(
        ["data.template_kwargs.identity=You are X (v1).", "data.template_kwargs.quiet=true"]
    ).config
    assert config.data.template_kwargs == {"identity": "You are X (v1).", "quiet": True}


def test_a_command_and_the_one_that_it_prints_work_with_odd_paths(zoo, tmp_path):
    data = tiny.write_prompts(tmp_path / "données (1).jsonl", count=5)
    settings = [f"target.model={zoo.folder('llama')}", f"data.path={data}", "generate.max_new_tokens=1", "tracker=none"]
    runs.execute(sys.executable, "-m", "specalign", f"run_dir={tmp_path}/it's [a]\\${{b}}", "stage=generate", *settings)

    run = tmp_path / "it's [a]${b}"
    config = compose_command(shlex.split(command_line(run, ["stage=generate"]))[3:]).config
    assert (config.run_dir, config.data.path) == (str(run), str(data))
    assert (run / "corpus" / "manifest.json").exists()

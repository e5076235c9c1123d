"""What a release wrote still opens, and what was written against it still runs.

These tests use only the command line and the public API. Never edit `released/` or `released_program.py` to make one
pass: migrate the format, or keep the old name.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import runs
import yaml
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RELEASED = HERE / "released" / "6742450"
SETTINGS = json.loads((RELEASED / "expected" / "settings.json").read_text())
METHODS = ["distill", "dspark", "eagle", "medusa"]

# Runs several commands in one process, which saves importing torch for each.
COMMANDS = """
import json, runpy, sys
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["specalign", *arguments]
    runpy.run_module("specalign", run_name="__main__")
"""


def python(folder, *arguments):
    variables = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "SPECALIGN_COSTS": str(folder / "timings")}
    return runs.execute(sys.executable, *arguments, cwd=folder, env=os.environ | variables)


def command(*settings):
    """The release's own settings, with these in place of any of the same key."""
    by_key = {setting.partition("=")[0]: setting for setting in (*SETTINGS["all"], "data.path=prompts.txt", *settings)}
    return list(by_key.values())


def read(path):
    return json.loads(path.read_text())


def contents(folder, pattern="*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def copy_release(parent):
    folder = shutil.copytree(RELEASED, parent / "released")
    # The release also left this empty folder, which git cannot store.
    (folder / "stopped" / ".corpus.partial" / "corpus").mkdir(exist_ok=True)
    return folder


@pytest.fixture
def copy(tmp_path):
    return copy_release(tmp_path)


@pytest.fixture(scope="module")
def continued(tmp_path_factory):
    """A copy in which today's commands have carried on from the release's, and their output."""
    folder = copy_release(tmp_path_factory.mktemp("continued"))
    shutil.copytree(folder / "run", folder / "exported")
    commands = [
        command("run_dir=exported", "stage=export", "name=eagle"),
        command("run_dir=run"),
        command("run_dir=run", *SETTINGS["unfinished"]),
        command("run_dir=stopped", "stage=generate"),
        command("run_dir=shared", "corpus.path=run/corpus", "stage=eagle", "train.warm_start=run/export/eagle"),
    ]
    return folder, python(folder, "-c", COMMANDS, json.dumps(commands))


def test_the_corpus_and_the_finished_checkpoints_are_reused_unchanged(continued):
    folder, _ = continued
    for part in ("corpus/features", *(f"checkpoints/{method}" for method in METHODS)):
        assert contents(folder / "run" / part) == contents(RELEASED / "run" / part) != {}
    for name in ("manifest.json", "part-00000.parquet"):
        assert (folder / "run" / "corpus" / name).read_bytes() == (RELEASED / "run" / "corpus" / name).read_bytes()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["stage=generate", "data.max_rows=9"], "the prompts"),
        (["stage=generate", "target.model=example/draft"], "the target"),
        (["stage=medusa", "train.accumulation_steps=7"], "train.accumulation_steps"),
    ],
)
def test_a_changed_input_is_still_noticed(copy, settings, named):
    """Keys that two recipes do not share are not compared, so a key that was not migrated would pass unseen."""
    with pytest.raises(AssertionError, match=rf"(?s)made with other inputs:.*{named}"):
        python(copy, "-m", "specalign", *command("run_dir=run", *settings))


def test_an_unfinished_training_ends_with_the_releases_weights(continued):
    folder, output = continued
    assert "resuming from step 2" in output
    resumed = load_file(folder / "run" / "checkpoints" / "unfinished" / "step-4" / "model.safetensors")
    expected = load_file(RELEASED / "expected" / "resumed.safetensors")
    assert resumed.keys() == expected.keys()
    for name, tensor in resumed.items():
        # A step moves a weight by about 1e-3. Another CPU rounds differently.
        assert (tensor.double() - expected[name].double()).abs().mean() < 1e-5, name


def test_an_unfinished_corpus_is_completed(continued):
    folder, output = continued
    assert "12 of 12 answers done" in output
    corpus_ids = [read(run / "corpus" / "manifest.json")["id"] for run in (folder / "stopped", RELEASED / "run")]
    assert corpus_ids[0] == corpus_ids[1]


def test_a_new_run_shares_the_corpus_and_starts_from_an_export(continued):
    folder, _ = continued
    manifest = runs.manifest(folder / "shared", "eagle")
    assert manifest["corpus"] == read(RELEASED / "run" / "corpus" / "manifest.json")["id"]
    assert manifest["start"]["model"] == "run/export/eagle"


def test_exports_keep_their_weights(continued):
    folder, _ = continued
    for pattern in ("*.safetensors", "*.gguf", "config.json"):
        released = contents(RELEASED / "run" / "export", pattern)
        assert released and released.items() <= contents(folder / "run" / "export", pattern).items()


def includes(new, old):
    """Whether `new` has every key and value of `old`, at every depth."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def test_an_exports_manifest_and_the_reports_figures_survive_a_new_export(continued):
    folder, _ = continued
    released = read(RELEASED / "run" / "export" / "eagle" / "specalign.json")
    rewritten = read(folder / "exported" / "export" / "eagle" / "specalign.json")

    # The recipe's keys are migrated, and the card names the export's new place.
    assert list(rewritten["recipe"].values()) == list(released["recipe"].values())
    assert [key for key in rewritten["recipe"] if " " in key] == []
    kept = {key: value for key, value in released.items() if key not in ("recipe", "format_version", "card")}
    assert kept["measured"]["results"] and includes(rewritten, kept)


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict) or prefix == ".checkpoints.recipe":
        return {prefix}
    return {prefix} | {path for key, item in value.items() for path in key_paths(item, f"{prefix}.{key}")}


def test_a_new_report_has_every_released_field_and_the_same_acceptance(continued):
    folder, _ = continued
    released = runs.report(RELEASED / "run")
    report = runs.report(folder / "run")
    assert key_paths(released) - key_paths(report) == set()

    def acceptance(results):
        return {(r["name"], r["step"], r["draft_shape"]): (r["accepted_length"], r["num_tokens"]) for r in results}

    assert acceptance(released["results"]).items() <= acceptance(report["results"]).items()


def test_the_released_report_is_archived_whole(continued):
    folder, _ = continued
    (archived,) = (folder / "run" / "earlier-reports").iterdir()
    assert read(archived) == runs.report(RELEASED / "run")


def test_exports_decode_as_they_did_and_timing_files_are_found(copy):
    output = python(copy, HERE / "write_release.py", "--decode")
    answers = json.loads(output.splitlines()[0])
    second_output = python(copy, HERE / "write_release.py", "--decode")
    answers_again = json.loads(second_output.splitlines()[0])
    expected = read(RELEASED / "expected" / "answers.json")
    for method in METHODS:
        assert answers[method]["token_ids"] == expected[method]["token_ids"]
        assert answers[method]["accepted_length"] == expected[method]["accepted_length"] > 1

        # The release drew its random numbers in another way, so its sampled tokens cannot be compared.
        sampled = answers[method]["sampled"]
        assert sampled == answers_again[method]["sampled"]
        assert sampled != answers[method]["token_ids"][: len(sampled)]
    assert contents(copy / "timings") == contents(RELEASED / "timings") != {}


def test_a_program_written_against_the_release_runs(copy):
    assert "The program ran to its end." in python(copy, HERE / "released_program.py")


def dotted(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def test_every_released_config_key_is_accepted(copy):
    released = dict(dotted(yaml.safe_load((RELEASED / "expected" / "config.yaml").read_text())))
    released |= {"stage": "plan", "run_dir": "new", "target.model": "example/target", "data.path": "prompts.txt"}
    overrides = [f"{key}={json.dumps(value)}" for key, value in released.items()]
    assert len(overrides) > 150
    assert "It should fit." in python(copy, "-m", "specalign", *overrides)


@pytest.mark.parametrize("preset", ["quickstart", "llama3.1-8b", "qwen3-8b", "llama3.3-70b"])
def test_every_released_preset_exists(tmp_path, preset):
    config = yaml.safe_load(python(tmp_path, "-m", "specalign", f"preset={preset}", "--cfg", "job"))
    assert config["target"]["model"]

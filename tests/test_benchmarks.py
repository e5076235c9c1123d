"""Each benchmark runs to its table on tiny models, and its contenders do the same work. No time is asserted."""

import runpy
from types import SimpleNamespace

import pytest
import tiny
from test_slow import ROOT, python

pytestmark = pytest.mark.slow


def table(name, *arguments):
    lines = python(ROOT / "scripts" / "benchmarks" / f"{name}.py", *arguments).splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    models = [f"target.model={zoo.folder('llama')}", f"draft.model={zoo.draft('llama')}"]
    data = [f"data.path={tiny.write_prompts(folder / 'prompts.jsonl')}", "generate.max_new_tokens=12"]
    tiny.command(f"run_dir={folder}/run", "stage=distill", *models, *data, "train.max_steps=2")
    return folder


def test_decoding_and_generation_give_transformers_answers(zoo, run):
    options = ["--prompts", run / "prompts.jsonl", "--target", zoo.folder("llama"), "--max-new-tokens", "6"]
    decoding = table("decoding", *options, "--draft", zoo.draft("llama"), "--num-prompts", "2")
    assert [line[-1] for line in decoding if line[0].startswith("specalign")] == ["2 of 2"] * 3
    assert [line[-1] for line in table("generation", *options, "--batch-sizes", "5")] == ["24 of 24"] * 2


def test_the_adaptive_contenders_give_the_plain_answers(zoo, run):
    (run / "code.jsonl").write_text('{"prompt": "def f():", "canonical_solution": " pass"}\n')
    options = ["--target", zoo.folder("llama"), "--drafter", zoo.draft("llama"), "--max-new-tokens", "6"]
    options += ["--prompts", run / "prompts.jsonl", "--edits", run / "code.jsonl", "--shapes", "2", "auto"]
    for experiment, count in (("useless", 3), ("lookup", 4), ("ssd", 4)):
        assert [line[-1] for line in table("adaptive", experiment, *options)] == ["100%"] * count


def test_distillation_follows_the_plain_loops_losses(run):
    plain, *ours = ([float(loss) for loss in line[-2:]] for line in table("distillation", run / "run", "--steps", "3"))
    assert ours == [pytest.approx(plain, rel=1e-3)] * 2


def test_replay_gives_the_decoded_acceptance(run):
    assert [line[-1] for line in table("replay", run / "run", "distill")] == ["2 of 2"] * 2


def test_the_others_run(zoo):
    assert len(table("linear", "--target", zoo.folder("llama"), "--repeats", "1")) == 6
    assert len(table("kernels", "--device", "cpu", "--vocab", "50", "--rows", "6", "--repeats", "1")) == 5
    small = ["--target", "tiny", "--draft", "tiny", "--max-new-tokens", "6"]
    assert len(table("random_weights", "--device", "cpu", *small)) == 4


def test_a_resumed_reference_job_claims_no_time(tmp_path):
    jobs, run = (
        SimpleNamespace(**runpy.run_path(ROOT / "scripts" / "benchmarks" / "reference" / "jobs.py")),
        tmp_path / "run",
    )
    with pytest.raises(SystemExit):
        jobs.command(run, "resumed", ["no_such_key=1"])
    for name in ("resumed", "whole"):
        jobs.command(run, name, ["--help"])
    assert jobs.seconds(run, "whole").isdigit() and "resumed" in jobs.seconds(run, "resumed")

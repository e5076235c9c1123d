"""Runs each benchmark on tiny models, and checks that the things it compares do the same work. No time is asserted."""

import runpy
from types import SimpleNamespace

import pytest
import tiny
from test_slow import ROOT, python

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "scripts" / "benchmarks"


def run_benchmark(name, *arguments):
    """Runs a script, and returns the cells of each row of its table, without the header and the alignment row."""
    lines = python(BENCHMARKS / f"{name}.py", *arguments).splitlines()
    table = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return table[2:]


def last_column(rows):
    return [row[-1] for row in rows]


@pytest.fixture(scope="module")
def folder(zoo, tmp_path_factory):
    """Holds prompts.jsonl, and a run that has distilled a draft model for two steps."""
    folder = tmp_path_factory.mktemp("benchmarks")
    tiny.command(
        f"run_dir={folder}/run",
        "stage=distill",
        f"target.model={zoo.folder('llama')}",
        f"draft.model={zoo.draft('llama')}",
        f"data.path={tiny.write_prompts(folder / 'prompts.jsonl')}",
        "generate.max_new_tokens=12",
        "train.max_steps=2",
    )
    return folder


@pytest.fixture
def common_options(zoo, folder):
    return ["--prompts", folder / "prompts.jsonl", "--target", zoo.folder("llama"), "--max-new-tokens", "6"]


def test_decoding_gives_the_answers_of_transformers(zoo, common_options):
    rows = run_benchmark("decoding", *common_options, "--draft", zoo.draft("llama"), "--num-prompts", "2")

    specalign_rows = [row for row in rows if row[0].startswith("specalign")]
    assert last_column(specalign_rows) == ["2 of 2"] * 3


def test_generation_gives_the_answers_of_transformers(common_options):
    rows = run_benchmark("generation", *common_options, "--batch-sizes", "5")

    assert last_column(rows) == ["24 of 24"] * 2


@pytest.mark.parametrize(
    ("experiment", "num_decoders"), [("lengths", 3), ("useless", 3), ("lookup", 4), ("rules", 2), ("ssd", 4)]
)
def test_the_decoders_of_an_adaptive_experiment_give_equal_answers(
    zoo, folder, common_options, experiment, num_decoders
):
    humaneval_file = folder / "code.jsonl"
    humaneval_file.write_text('{"prompt": "def f():", "canonical_solution": " pass"}\n')
    options = [*common_options, "--drafter", zoo.draft("llama"), "--edits", humaneval_file, "--shapes", "2", "auto"]

    rows = run_benchmark("adaptive", experiment, *options)

    assert last_column(rows) == ["100%"] * num_decoders


def test_distillation_has_the_losses_of_the_plain_loop(folder):
    rows = run_benchmark("distillation", folder / "run", "--steps", "3")

    # The last two columns are the first step's loss and the last step's.
    plain_losses, *specalign_losses = [[float(cell) for cell in row[-2:]] for row in rows]
    assert specalign_losses == [pytest.approx(plain_losses, rel=1e-3)] * 2


def test_replay_gives_the_decoded_acceptance(folder):
    rows = run_benchmark("replay", folder / "run", "distill")

    assert last_column(rows) == ["2 of 2"] * 2


def test_linear_prints_a_row_for_each_number_of_tokens(zoo):
    rows = run_benchmark("linear", "--target", zoo.folder("llama"), "--repeats", "1")

    assert len(rows) == 6


def test_fused_kernels_prints_a_row_for_each_case():
    rows = run_benchmark("fused_kernels", "--device", "cpu", "--vocab", "50", "--rows", "6", "--repeats", "1")

    assert len(rows) == 5


def test_random_weights_prints_a_row_for_each_decoder():
    options = ["--device", "cpu", "--target", "tiny", "--draft", "tiny", "--max-new-tokens", "6"]

    assert len(run_benchmark("random_weights", *options)) == 4


def test_a_resumed_reference_command_reports_no_time(tmp_path):
    commands = SimpleNamespace(**runpy.run_path(BENCHMARKS / "reference" / "commands.py"))
    run_dir = tmp_path / "run"

    with pytest.raises(SystemExit):
        commands.run_command(run_dir, "resumed", ["no_such_key=1"])
    commands.run_command(run_dir, "resumed", ["--help"])
    commands.run_command(run_dir, "whole", ["--help"])

    assert commands.format_cpu_seconds(run_dir, "whole").isdigit()
    assert "resumed" in commands.format_cpu_seconds(run_dir, "resumed")

"""Runs each benchmark on tiny models, and checks that the things it compares do the same work. No time is asserted."""

import os
import runpy
import shutil
import subprocess
import sys
from itertools import groupby
from types import SimpleNamespace

import pytest
import tiny
from test_slow import ROOT, python

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "scripts" / "benchmarks"


def run_benchmark(name, *arguments):
    """Runs a script, and returns the cells of each row of its table, without the header and the alignment row."""
    (table,) = parse_tables(python(BENCHMARKS / f"{name}.py", *arguments))
    return table


def parse_tables(text):
    """Returns the rows of each Markdown table in the text."""
    tables = [list(lines) for is_table, lines in groupby(text.splitlines(), lambda line: line[:1] == "|") if is_table]
    return [[line[2:-2].split(" | ") for line in table[2:]] for table in tables]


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


@pytest.mark.exhaustive
def test_decoding_gives_the_answers_of_transformers(zoo, common_options):
    rows = run_benchmark("decoding", *common_options, "--draft", zoo.draft("llama"), "--num-prompts", "2")

    specalign_rows = [row for row in rows if row[0].startswith("specalign")]
    assert last_column(specalign_rows) == ["2 of 2"] * 3


@pytest.mark.exhaustive
def test_generation_gives_the_answers_of_transformers(common_options):
    rows = run_benchmark("generation", *common_options, "--batch-sizes", "5")

    assert last_column(rows) == ["24 of 24"] * 2


@pytest.mark.sample(1)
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


@pytest.mark.exhaustive
def test_distillation_has_the_losses_of_the_plain_loop(folder):
    rows = run_benchmark("distillation", folder / "run", "--steps", "3")

    # The last two columns are the first step's loss and the last step's.
    plain_losses, *specalign_losses = [[float(cell) for cell in row[-2:]] for row in rows]
    assert specalign_losses == [pytest.approx(plain_losses, rel=1e-3)] * 2


@pytest.mark.exhaustive
def test_replay_gives_the_decoded_acceptance(folder):
    rows = run_benchmark("replay", folder / "run", "distill")

    assert last_column(rows) == ["2 of 2"] * 2


@pytest.mark.exhaustive
def test_against_commit_finds_the_same_answers_in_a_copy_of_this_checkout(zoo, common_options, tmp_path):
    for name in ("specalign", "conf", "data"):
        shutil.copytree(ROOT / name, tmp_path / name)
    options = ["--other", tmp_path, "--drafter", zoo.draft("llama"), "--num-prompts", "2"]
    generate_options = ["--generate-prompts", "6", "--generate-tokens", "4", "--generate-repeats", "1"]

    rows = run_benchmark("against_commit", *common_options, *options, *generate_options)

    assert last_column(rows) == ["2 of 2"] * 3 + ["1 of 1"]


@pytest.mark.exhaustive
def test_training_against_commit_finds_the_same_losses_in_this_checkout(zoo):
    settings = [f"target.model={zoo.folder('llama')}", "data.max_rows=6", "generate.max_new_tokens=4"]
    rows = run_benchmark("training_against_commit", *settings, "--other", ROOT, "--methods", "eagle", "--steps", "2")
    assert last_column(rows) == ["0.000"]


@pytest.mark.exhaustive
def test_corpus_makes_rows_of_the_length_asked_for():
    rows = run_benchmark("corpus", "--rows", "50", "--row-length", "100")
    assert [row[:2] for row in rows] == [["50", "100"]]


@pytest.mark.exhaustive
@pytest.mark.skipif("SPECULATORS_PYTHON" not in os.environ, reason="needs SPECULATORS_PYTHON")
def test_peer_gives_us_no_more_tokens_than_speculators_had(zoo, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "train.jsonl")
    run = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", f"data.path={prompts}"]
    tiny.command(*run, "stage=generate", "generate.max_new_tokens=12")
    options = ["--prompts", tiny.write_prompts(tmp_path / "new.jsonl", count=4, prefix="Another")]
    options += ["--python", os.environ["SPECULATORS_PYTHON"], "--vocab-size", "150", "--num-seeds", "1"]
    options += ["--peer-steps", "4", "--peer-settings", "muon-1e-3", "--our-settings", "defaults"]

    *_, (peer, equal_tokens, _) = parse_tables(python(BENCHMARKS / "peer.py", tmp_path / "run", *options))

    peer_tokens, our_tokens = (int(row[2].replace(",", "")) for row in (peer, equal_tokens))
    assert peer_tokens - 4 * 12 < our_tokens <= peer_tokens


def test_batches_gives_the_same_answers_at_every_size(zoo, common_options):
    options = ["--drafter", zoo.draft("llama"), "--num-prompts", "6", "--batch-sizes", "1", "2"]
    generate_options = ["--generate-prompts", "6", "--generate-batch-sizes", "2", "4", "--generate-repeats", "2"]

    output = python(BENCHMARKS / "batches.py", *common_options, *options, *generate_options)

    generate_rows, auto_rows = parse_tables(output)
    assert last_column(generate_rows) == ["6 of 6"] * 2
    assert last_column(auto_rows) == ["6 of 6", "3 of 3"]


def test_linear_prints_a_row_for_each_number_of_tokens(zoo):
    rows = run_benchmark("linear", "--target", zoo.folder("llama"), "--repeats", "1")

    assert len(rows) == 6


def test_fused_kernels_prints_a_row_for_each_case():
    rows = run_benchmark("fused_kernels", "--device", "cpu", "--vocab", "50", "--rows", "6", "--repeats", "1")

    assert len(rows) == 5


def test_round_cost_counts_one_read_a_round_for_every_drafter():
    rows = run_benchmark("round_cost", "--rounds", "1")

    assert {row[0].split(",")[0] for row in rows} == {"plain", "draft model", "medusa", "eagle", "dspark"}
    assert set(last_column(rows)) == {"1"}


def run_gpu_script(folder, *arguments):
    """Runs gpu.sh on the CPU with tiny models, and returns its exit status and the cells of its rows by name.

    Its Python claims to have a GPU, fails one GPU test, and cannot import what a GPU's machine may lack.
    """
    missing = ["hydra", "omegaconf", "datasets", "wandb", "deepspeed", "pyarrow", "xopen", "gguf"]
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    fake_python = folder / "python"
    fake_python.write_text(
        "#!/bin/sh\n"
        '[ "$1" = -c ] && exit 0\n'
        '[ "$1" = -m ] && echo "FAILED tests/test_a.py::test_b - assert a | b" && exit 1\n'
        f'exec "{sys.executable}" "$@"\n'
    )
    fake_python.chmod(0o755)

    options = ["--device", "cpu", "--target", "tiny", "--draft", "tiny", "--max-new-tokens", "6"]
    environment = os.environ | {"PYTHON": str(fake_python), "PYTHONPATH": str(folder), "TRITON_INTERPRET": "1"}
    command = ["bash", ROOT / "scripts" / "gpu.sh", *options, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    (table,) = parse_tables(result.stdout)
    return result.returncode, {name: cells for name, *cells in table}


def test_the_gpu_script_measures_every_row_and_reports_a_failed_test(tmp_path):
    status, rows = run_gpu_script(tmp_path, "--layer-kernel", "stock")

    assert status == 1
    assert rows.pop("the GPU tests")[0] == "FAILED"
    assert rows.pop("tests/test_a.py::test_b") == ["FAILED", "", "", "assert a / b"]
    assert len(rows) == 29
    assert [cells for cells in rows.values() if not cells[0][0].isdigit()] == []


@pytest.mark.exhaustive
def test_the_gpu_script_goes_on_after_a_failed_row(tmp_path):
    _, rows = run_gpu_script(tmp_path, "--layer-kernel", "unknown")

    measured, *_, note = rows["plain step, batch 1"]
    assert measured == "FAILED"
    assert "target.layer_kernel=unknown is not available" in note
    assert rows["fused kernel: the loss of 6 tokens"][0].endswith("us")


def test_the_gpu_script_prints_a_table_if_the_benchmarks_cannot_start(tmp_path):
    _, rows = run_gpu_script(tmp_path, "--unknown")

    assert "unrecognized arguments: --unknown" in rows["the benchmarks"][-1]


def test_a_resumed_reference_command_reports_no_time(tmp_path):
    commands = SimpleNamespace(**runpy.run_path(BENCHMARKS / "reference" / "commands.py"))
    run_dir = tmp_path / "run"

    with pytest.raises(SystemExit):
        commands.run_command(run_dir, "resumed", ["no_such_key=1"])
    commands.run_command(run_dir, "resumed", ["--help"])
    commands.run_command(run_dir, "whole", ["--help"])

    assert commands.format_cpu_seconds(run_dir, "whole").isdigit()
    assert "resumed" in commands.format_cpu_seconds(run_dir, "resumed")


@pytest.mark.exhaustive
def test_every_wait_policy_is_timed_idle_and_busy(zoo):
    rows = run_benchmark("wait_policy", "--model", zoo.folder("llama"), "--turns", "3")
    assert len(rows) == 4
    assert all(float(row[1]) > 0 and float(row[3]) > 0 for row in rows)

"""Checks that no signal, damaged file, full disk or concurrent command loses work or changes a result."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import rank_worker
import runs
import tiny
import torch

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.distributed.process_group import SINGLE_PROCESS, slurm_variables
from specalign.generation import answering
from specalign.training.checkpoints import CheckpointWriter
from specalign.training.loop import Trainer
from specalign.utils.locks import Lock
from specalign.utils.signals import Stopped


@pytest.fixture(scope="module")
def base(zoo, tmp_path_factory):
    data = tiny.write_prompts(tmp_path_factory.mktemp("data") / "data.jsonl")
    models = [f"target.model={zoo.folder('llama')}", f"draft.model={zoo.draft('llama')}", f"data.path={data}"]
    return [*models, "generate.max_new_tokens=10", "generate.batch_size=4", "train.max_steps=9", "train.save_every=3"]


@pytest.fixture(scope="module")
def uninterrupted(base, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    tiny.command(f"run_dir={run}", *base, "stage=medusa")
    return run


def stop_at(step, *settings):
    """Runs a command that gets SIGTERM during this training step."""
    rank_worker.run([f"stop:0:{step}", "tracker=none", *settings], SINGLE_PROCESS)


def assert_same(run, expected):
    """Asserts that two runs have the same corpus and the same weights, to the bit."""
    assert Corpus(run / "corpus").id == Corpus(expected / "corpus").id
    torch.testing.assert_close(runs.weights(run), runs.weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize("method", [["stage=distill"], ["stage=eagle"], ["stage=eagle", "eagle.variant=eagle1"]])
def test_a_resumed_run_equals_an_uninterrupted_one(base, tmp_path, method, caplog):
    tiny.command(f"run_dir={tmp_path}/a", *base, *method)
    for step in (2, 3, 7):
        stop_at(step, f"run_dir={tmp_path}/b", *base, *method)
    tiny.command(f"run_dir={tmp_path}/b", *base, *method)
    assert all(f"resuming from step {step}" in caplog.text for step in (2, 3, 7))
    assert_same(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
def test_wandb_continues_one_run_with_every_step_once(base, tmp_path):
    settings = [f"run_dir={tmp_path}", *base, "methods=[medusa]", "tracker=wandb", "track_exports=true"]
    stop_at(4, *settings)
    tiny.command(*settings, "eval.max_new_tokens=4")
    generate, first, second, evaluate, export = logged = runs.wandb_runs(tmp_path)
    assert [run["name"] for run in logged] == ["generate", "medusa", "medusa", "evaluate", "export"]
    assert first["id"] == second["id"]
    assert len({run["id"] for run in logged}) == 4
    assert len({run["group"] for run in logged}) == 1
    assert first["config"]["train"]["max_steps"] == 9
    history = first["history"] + second["history"]
    assert [row["_step"] for row in history] == list(range(1, 10))
    assert all(row["train/loss"] > 0 and row["train/tokens_per_second"] > 0 for row in history)
    for step in (3, 6, 9):
        stored = runs.manifest(tmp_path, "medusa", step)["validation"]
        assert history[step - 1]["validation/loss"] == stored["loss"]
        assert [history[step - 1][f"validation/acceptance_by_position/{k}"] for k in (1, 2, 3)] == stored[
            "acceptance_by_position"
        ]
    assert generate["history"][0]["generate/rows"] == 24
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert evaluate["history"][0]["results.nrows"] == len(results)
    (artifact,) = export["artifacts"]
    assert "model.safetensors" in [entry.path for entry in artifact.manifest.contents]


def test_steps_that_wandb_lost_are_logged_on_resuming(base, tmp_path, monkeypatch):
    settings = [f"run_dir={tmp_path}", *base, "stage=medusa", "tracker=wandb"]
    stop_at(2, *settings)
    with monkeypatch.context() as patched:
        patched.setattr("wandb.Run.log", lambda *_, **__: 1 / 0)
        stop_at(5, *settings)
    tiny.command(*settings)
    logged = [row["_step"] for run in runs.wandb_runs(tmp_path) if run["name"] == "medusa" for row in run["history"]]
    assert logged == list(range(1, 10))


def test_a_tracker_that_breaks_midway_does_not_end_training(base, uninterrupted, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("wandb.Run.log", lambda *_, **__: 1 / 0)
    tiny.command(f"run_dir={tmp_path}", *base, "stage=medusa", "tracker=wandb")
    assert caplog.text.count("wandb failed") == 2
    assert_same(tmp_path, uninterrupted)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
@pytest.mark.slow
def test_a_signal_saves_and_stops_the_process(base, tmp_path, number):
    command = [sys.executable, "-m", "specalign", f"run_dir={tmp_path}", *base, "stage=medusa", "tracker=none"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SLURM")}
    endless = ["train.max_steps=1000000", "train.save_every=1000000", "train.save_minutes=0.02"]
    process = subprocess.Popen([*command, *endless], stderr=subprocess.PIPE, text=True, env=environment)
    try:
        runs.wait_for(lambda: runs.steps(tmp_path, "medusa"))
        process.send_signal(number)
        printed = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number
    assert "Traceback" not in printed
    assert f"saved at step {runs.steps(tmp_path, 'medusa')[-1]}." in printed


@pytest.mark.sample(4)
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("file", ["model.safetensors", "specalign.json", "checksums.json", "resume/state.safetensors"])
def test_a_damaged_checkpoint_is_skipped(base, uninterrupted, tmp_path, caplog, file, damage):
    settings = [f"run_dir={tmp_path}", *base, "stage=medusa"]
    stop_at(6, *settings)
    path = tmp_path / "checkpoints" / "medusa" / "step-6" / file
    content = path.read_bytes()
    path.unlink()
    if damage == "flip":
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    elif damage == "truncate":
        path.write_bytes(content[:-9])
    tiny.command(*settings)
    assert "is passed over" in caplog.text
    assert "resuming from step 3" in caplog.text
    assert_same(tmp_path, uninterrupted)


def test_a_damaged_last_checkpoint_is_never_exported_and_is_repaired(base, uninterrupted, tmp_path, caplog):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    (run / "checkpoints" / "medusa" / "step-9" / "model.safetensors").write_bytes(b"")
    tiny.command(f"run_dir={run}", "stage=export")
    assert json.loads((run / "export" / "medusa" / "specalign.json").read_text())["step"] < 9
    assert "unfinished, at step 6 of 9" in caplog.text
    tiny.command(f"run_dir={run}", *base, "stage=medusa")
    assert "resuming from step 6" in caplog.text
    assert len(list(run.glob("checkpoints/medusa/damaged-step-9-*"))) == 1
    assert_same(run, uninterrupted)


def test_a_full_disk_leaves_the_last_good_checkpoint(base, uninterrupted, tmp_path):
    settings = [f"run_dir={tmp_path}", *base, "stage=medusa"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    stop_at(3, *settings)
    # The system refuses the write: there is room for the weights, and not for the optimiser.
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"(?s)Cannot save step 6.*Step 3 is intact"):
            tiny.command(*settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "checkpoints" / "medusa").iterdir()] == ["step-3"]
    tiny.command(*settings)
    assert_same(tmp_path, uninterrupted)


def test_the_last_few_and_the_best_are_kept_across_a_resume(base, tmp_path, monkeypatch):
    validate = Trainer.validate

    def best_at_two(trainer, *arguments, **options):
        accepted_length = 2.0 if trainer.progress.step == 2 else 1.0
        return replace(validate(trainer, *arguments, **options), accepted_length=accepted_length)

    monkeypatch.setattr(Trainer, "validate", best_at_two)
    settings = [f"run_dir={tmp_path}", *base, "stage=medusa", "train.save_every=1", "train.keep_checkpoints=3"]
    stop_at(6, *settings)
    assert runs.steps(tmp_path, "medusa") == [2, 4, 5, 6]
    tiny.command(*settings)
    assert runs.steps(tmp_path, "medusa") == [2, 7, 8, 9]
    assert [path.parent.name for path in tmp_path.glob("checkpoints/medusa/*/resume")] == ["step-8"]


@pytest.mark.parametrize("step", [1, 3])
def test_stopping_a_replacement_before_its_first_checkpoint_keeps_the_old_drafter(base, uninterrupted, tmp_path, step):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    stop_at(step, f"run_dir={run}", *base, "stage=medusa", "train.save_every=5", "overwrite=true")
    kept = {key: tensor for key, tensor in runs.weights(run).items() if "/step-1/" not in key}
    torch.testing.assert_close(kept, runs.weights(uninterrupted), rtol=0, atol=0)


def test_a_replacement_that_is_killed_before_it_prunes_resumes(base, uninterrupted, tmp_path, monkeypatch, caplog):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    settings = [f"run_dir={run}", *base, "stage=medusa", "train.max_steps=4", "train.save_every=2", "overwrite=true"]
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(CheckpointWriter, "prune", lambda _: sys.exit())
        tiny.command(*settings)
    assert runs.steps(run, "medusa") == [2, 3, 6, 9]
    tiny.command(*settings)
    assert runs.steps(run, "medusa") == [2, 4]
    assert "resuming from step 2" in caplog.text


@pytest.fixture
def answers(monkeypatch):
    """Counts the answers. Generation stops once, when `limit` are done."""
    counter = SimpleNamespace(count=0, limit=None)
    generate_plain = answering.generate_plain

    def counted(*arguments):
        for answer in generate_plain(*arguments):
            if counter.count == counter.limit:
                counter.limit = None
                raise Stopped(signal.SIGTERM)
            counter.count += 1
            yield answer

    monkeypatch.setattr(answering, "generate_plain", counted)
    return counter


# Native layers repeat only the torn answer. Stock layers repeat its whole group of 4, of which 2 were done.
@pytest.mark.sample(2)
@pytest.mark.parametrize(("layers", "num_repeated"), [pytest.param("native", 1, marks=tiny.needs_x86), ("stock", 2)])
@pytest.mark.parametrize("sampling", ["generate.temperature=0", "generate.temperature=1"])
def test_generation_resumes_from_a_torn_line(base, tmp_path, answers, sampling, layers, num_repeated):
    settings = [*base, "stage=medusa", sampling, "corpus.feature_cache_gb=0.0005"]
    answers.limit = 18
    settings += [f"target.layer_kernel={layers}", "generate.batch_size=4"]
    with pytest.raises(Stopped):
        tiny.command(f"run_dir={tmp_path}/b", *settings)
    (journal,) = tmp_path.glob("b/.corpus.partial/answers/*")
    journal.write_bytes(journal.read_bytes()[:-20])
    tiny.command(f"run_dir={tmp_path}/b", *settings)
    assert answers.count == 24 + num_repeated
    assert not (tmp_path / "b" / ".corpus.partial").exists()
    tiny.command(f"run_dir={tmp_path}/a", *settings)
    assert_same(tmp_path / "b", tmp_path / "a")
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("b/corpus/features/*")) <= 500_000


def test_unfinished_answers_are_neither_mixed_nor_dropped_unasked(base, uninterrupted, tmp_path, answers):
    settings = [f"run_dir={tmp_path}", *base, "stage=generate"]
    answers.limit = 8
    with pytest.raises(Stopped):
        tiny.command(*settings)
    with pytest.raises(UserError, match=r"(?s)unfinished corpus.*was 10, now 5"):
        tiny.command(*settings, "generate.max_new_tokens=5")
    tiny.command(*settings, "generate.batch_size=8")
    assert answers.count == (24 if tiny.RUNNABLE else 32)
    assert Corpus(tmp_path / "corpus").id == Corpus(uninterrupted / "corpus").id


def test_a_second_writer_is_refused_and_another_name_is_not(base, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    with Lock(run / ".locks" / "checkpoints-eagle") as drafter, Lock(run / ".corpus.lock") as corpus:
        assert drafter.acquire(write=True)
        assert corpus.acquire(write=False)
        with pytest.raises(UserError, match=r"Another command is writing .*checkpoints/eagle"):
            tiny.command(f"run_dir={run}", "stage=eagle")
        tiny.command(f"run_dir={run}", "stage=eagle", "name=other", "train.max_steps=1")
        with pytest.raises(UserError, match="Another command is reading"):
            tiny.command(f"run_dir={run}", "stage=generate", "generate.max_new_tokens=3", "overwrite=true")


def test_a_job_waits_for_the_corpus_that_another_is_writing(base, uninterrupted, tmp_path, caplog, answers):
    lock = Lock(tmp_path / ".corpus.lock")
    assert lock.acquire(write=True)
    with pytest.raises(UserError, match=r"Another command is writing .*corpus"):
        tiny.command(f"run_dir={tmp_path}", *base, "stage=generate")

    def finish_writing():
        with lock:
            runs.wait_for(lambda: "Waiting for" in caplog.text, 60)
            shutil.copytree(uninterrupted / "corpus", tmp_path / "corpus")

    threading.Thread(target=finish_writing).start()
    tiny.command(f"run_dir={tmp_path}", *base, "stage=medusa")
    assert answers.count == 0
    assert_same(tmp_path, uninterrupted)


def test_ranks_come_from_slurms_variables():
    step = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_STEP_ID": "0"}
    step |= {"SLURM_STEP_NODELIST": "r[2-3]gpu[07,09],x", "SLURM_JOB_ID": "5"}
    step |= {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
    found = slurm_variables(step)
    assert [found[key] for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["9", "11", "1", "3"]
    assert found["MASTER_ADDR"] == "r2gpu07"
    assert found["MASTER_PORT"] != slurm_variables(step | {"SLURM_JOB_ID": "6"})["MASTER_PORT"]
    assert slurm_variables(step | {"MASTER_ADDR": "ib0"})["MASTER_ADDR"] == "ib0"
    # Under torchrun, and in a batch script without srun.
    assert slurm_variables(step | {"RANK": "0"}) == slurm_variables({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == {}


STOPPED_JOB = """
import pathlib, psutil, signal, sys, wandb
from specalign.cli import main as cli
from specalign.stages import pipeline
from specalign.training.tracking import Tracker

moment = sys.argv.pop()

def stop_if(now):
    if now == moment:
        print("helpers:", bool(psutil.Process().children()))
        signal.raise_signal(signal.SIGTERM)

def stage(*_):
    with Tracker(True, pathlib.Path(), "stage", {}):
        stop_if("working")
    stop_if("between-stages")

finish = wandb.Run.finish
pipeline.run_pipeline = stage
wandb.Run.finish = lambda run, **options: (stop_if("finishing"), finish(run, **options))
try:
    cli.main()
except SystemExit as end:
    print("status:", end.code)
for helper in psutil.Process().children(recursive=True):
    helper.kill()
    helper.wait()
"""


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("moment", ["working", "finishing", "between-stages"])
def test_a_stopped_job_ends_quietly_when_wandbs_helper_is_killed_too(tmp_path, moment):
    printed = runs.execute(sys.executable, "-c", STOPPED_JOB, "run_dir=run", moment, cwd=tmp_path)
    assert "helpers: True\nstatus: 143" in printed, printed
    assert "Traceback" not in printed, printed

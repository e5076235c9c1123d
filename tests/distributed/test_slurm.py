"""A real one-node SLURM, started by scripts/local_slurm.sh."""

import os
import shutil
import subprocess
import sys

import pytest
import runs
import tiny
import torch
from runs import ROOT, execute, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("sbatch"), reason="needs SLURM's packages")]
TWO_TASKS = ["--ntasks-per-node=2", "--cpus-per-task=1"]
SUBMITIT = [sys.executable, "-m", "specalign", "-m", "hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null"]
SUBMITIT += ["hydra.launcher.cpus_per_task=1"]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """It lives until its input closes."""
    command = [ROOT / "scripts" / "local_slurm.sh", "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        config = process.stdout.readline().strip()
        assert config, "SLURM did not start"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", config)
            patch.setenv("PYTHON", sys.executable)
            patch.setenv("OMP_NUM_THREADS", "1")
            yield


@pytest.fixture
def base(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tiny.write_prompts(tmp_path / "a; $(b) c.jsonl")
    return [f"target.model={zoo.folder('llama')}", f"data.path='{data}'", "generate.max_new_tokens=8"]


def state(job, field="JobState"):
    return dict(pair.partition("=")[::2] for pair in execute("scontrol", "show", "job", job).split())[field]


def interrupt_when_training(run, job, interrupt):
    """Returns once the job is back in the queue."""
    restarts, before = state(job, "Restarts"), runs.steps(run, "medusa")
    wait_for(lambda: runs.steps(run, "medusa") != before or state(job) == "FAILED")
    assert state(job) == "RUNNING", execute("scontrol", "show", "job", job)
    execute(*interrupt)
    wait_for(lambda: state(job) == "PENDING" and state(job, "Restarts") != restarts, 90)


def test_a_job_that_times_out_and_is_pre_empted_finishes_as_an_unbroken_one(base, tmp_path):
    run = tmp_path / "run"
    settings = [*base, "stage=medusa", "train.max_steps=800", "train.learning_rate=1e-4", "train.num_checkpoints=1"]
    tiny.command(f"run_dir={tmp_path}/unbroken", *settings)
    settings += [f"run_dir={run}", "train.strategy=zero2", "train.save_minutes=0.01"]
    job = execute("sbatch", "--parsable", *TWO_TASKS, ROOT / "scripts" / "job.sbatch", *settings).strip()
    interrupt_when_training(run, job, ["scancel", "--signal=USR1", job])
    interrupt_when_training(run, job, ["sbatch", "--partition=urgent", "--ntasks=2", "--wrap=true"])
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"))
    printed = (tmp_path / f"specalign-{job}.log").read_text()
    assert (state(job), state(job, "Restarts")) == ("COMPLETED", "2"), printed
    assert printed.count("is saved at step") == printed.count("resuming from step") == 2, printed
    assert "on 2 rank(s) (DeepSpeedEngine" in runs.manifest(run, "medusa")["strategy"]
    torch.testing.assert_close(runs.weights(run), runs.weights(tmp_path / "unbroken"), atol=1e-4, rtol=0)
    logged = [part for part in runs.wandb_runs(run) if part["name"] == "medusa"]
    assert len({part["id"] for part in logged}) == 1
    assert list(runs.curve(run, "medusa")) == list(range(1, 801)) and "Traceback" not in printed


def test_a_sweep_shares_one_corpus(base, tmp_path):
    sweep = ["stage=medusa", "medusa.num_heads=1,2", "name=m${medusa.num_heads}", "train.max_steps=2"]
    execute(*SUBMITIT, f"run_dir={tmp_path}/run", *base, *sweep)
    assert [runs.manifest(tmp_path / "run", name)["recipe"]["medusa.num_heads"] for name in ("m1", "m2")] == [1, 2]
    printed = "".join(path.read_text() for path in tmp_path.glob("run/slurm/*/*.out"))
    assert printed.count("generate: 24 answers") == printed.count("reusing the corpus") == 1


def test_submitit_requeues_a_two_task_job(base, tmp_path):
    run = tmp_path / "run"
    settings = [
        "stage=medusa",
        "train.max_steps=600",
        "train.save_minutes=0.01",
        "train.strategy=zero3",
        "tracker=none",
    ]
    launcher = subprocess.Popen([*SUBMITIT, "hydra.launcher.tasks_per_node=2", f"run_dir={run}", *base, *settings])
    try:
        job = wait_for(lambda: next(run.glob("slurm/*/*_log.out"), None)).parent.name
        interrupt_when_training(run, job, ["scancel", "--signal=USR2", job])
        assert launcher.wait(240) == 0
    finally:
        launcher.kill()
    assert state(job, "Restarts") == "1" and "zero3 on 2 rank" in runs.manifest(run, "medusa", 600)["strategy"]


def test_a_mistake_in_a_job_reaches_the_terminal(base, tmp_path):
    result = subprocess.run([*SUBMITIT, *base, "stage=distill"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Set draft.model" in result.stderr and "Traceback" not in result.stderr


def test_stages_as_dependent_jobs(base, tmp_path):
    settings = [f"run_dir={tmp_path}/run", *base, "train.max_steps=2", "eval.max_new_tokens=4", "tracker=none"]
    environment = os.environ | {"METHODS": "eagle medusa"}
    last = execute(ROOT / "scripts" / "submit_stages.sh", "--cpus-per-task=1", *settings, env=environment).split()[0]
    wait_for(lambda: state(last) in ("COMPLETED", "FAILED", "CANCELLED"))
    assert sorted(path.name for path in (tmp_path / "run" / "export").iterdir()) == ["eagle", "medusa"]
    assert (tmp_path / "run" / "report.json").exists()

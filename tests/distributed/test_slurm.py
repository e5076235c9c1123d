"""Runs specalign as jobs on a real one-node SLURM cluster, which scripts/local_slurm.sh starts."""

import os
import shutil
import subprocess
import sys

import pytest
import real_vllm
import runs
import tiny
import torch
from runs import ROOT, execute, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("sbatch"), reason="needs SLURM's packages")]

TWO_TASKS = ["--ntasks-per-node=2", "--cpus-per-task=1"]
# Submits specalign through Hydra's submitit launcher.
SUBMITIT = [
    sys.executable,
    "-m",
    "specalign",
    "-m",
    "hydra/launcher=slurm",
    "hydra.launcher.gpus_per_node=null",
    "hydra.launcher.cpus_per_task=1",
]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Starts the cluster. It stops when `cat` exits, which happens when this fixture closes its stdin."""
    command = [ROOT / "scripts" / "local_slurm.sh", "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        config_path = process.stdout.readline().strip()
        assert config_path, "SLURM did not start"

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", config_path)
            patch.setenv("PYTHON", sys.executable)
            patch.setenv("OMP_NUM_THREADS", "1")
            yield


@pytest.fixture
def base(zoo, tmp_path, monkeypatch):
    """Returns the settings of every job here. The data file's name breaks any script that fails to quote it."""
    monkeypatch.chdir(tmp_path)
    data = tiny.write_prompts(tmp_path / "a; $(b) c.jsonl")
    return [f"target.model={zoo.folder('llama')}", f"data.path='{data}'", "generate.max_new_tokens=8"]


def job_field(job_id, name):
    """Returns one field of `scontrol show job`."""
    fields = {}
    for pair in execute("scontrol", "show", "job", job_id).split():
        key, _, value = pair.partition("=")
        fields[key] = value
    return fields[name]


def job_state(job_id):
    return job_field(job_id, "JobState")


def interrupt_when_training(run, job_id, interrupt_command):
    """Waits for a new checkpoint, runs the command, and waits until the job is back in the queue."""
    restarts_before = job_field(job_id, "Restarts")
    steps_before = runs.steps(run, "medusa")
    wait_for(lambda: runs.steps(run, "medusa") != steps_before or job_state(job_id) == "FAILED")
    assert job_state(job_id) == "RUNNING", execute("scontrol", "show", "job", job_id)

    execute(*interrupt_command)
    wait_for(lambda: job_state(job_id) == "PENDING" and job_field(job_id, "Restarts") != restarts_before, seconds=90)


def test_a_job_that_times_out_and_is_pre_empted_finishes_as_an_unbroken_one(base, tmp_path):
    run = tmp_path / "run"
    settings = [*base, "stage=medusa", "train.max_steps=800", "train.learning_rate=1e-4", "train.num_checkpoints=1"]
    tiny.command(f"run_dir={tmp_path}/unbroken", *settings)

    settings += [f"run_dir={run}", "train.strategy=zero2", "train.save_minutes=0.01"]
    job_id = execute("sbatch", "--parsable", *TWO_TASKS, ROOT / "scripts" / "job.sbatch", *settings).strip()
    # SLURM sends USR1 shortly before the time limit.
    interrupt_when_training(run, job_id, ["scancel", "--signal=USR1", job_id])
    # A job in the urgent partition pre-empts this one.
    interrupt_when_training(run, job_id, ["sbatch", "--partition=urgent", "--ntasks=2", "--wrap=true"])
    wait_for(lambda: job_state(job_id) in ("COMPLETED", "FAILED"))

    printed = (tmp_path / f"specalign-{job_id}.log").read_text()
    assert job_state(job_id) == "COMPLETED", printed
    assert job_field(job_id, "Restarts") == "2", printed
    assert printed.count("is saved at step") == 2, printed
    assert printed.count("resuming from step") == 2, printed
    assert "Traceback" not in printed

    assert "on 2 rank(s) (DeepSpeedEngine" in runs.manifest(run, "medusa")["strategy"]
    torch.testing.assert_close(runs.weights(run), runs.weights(tmp_path / "unbroken"), atol=1e-4, rtol=0)

    wandb_ids = {log["id"] for log in runs.wandb_runs(run) if log["name"] == "medusa"}
    assert len(wandb_ids) == 1
    assert list(runs.curve(run, "medusa")) == list(range(1, 801))


@pytest.mark.exhaustive
@real_vllm.needs_vllm
def test_one_job_starts_vllm_and_two_ranks_and_saves_at_its_time_limit(base, tmp_path):
    run = tmp_path / "run"
    settings = [*base, f"target.model={real_vllm.make_target(tmp_path / 'target')}", *real_vllm.settings()]
    settings += [f"run_dir={run}", "stage=medusa", "train.strategy=zero2", "corpus.feature_cache_gb=0", "tracker=none"]
    settings += ["train.max_steps=1000", "train.save_every=5", "max_requeues=0", f"vllm.scratch={tmp_path}/scratch"]
    job_id = execute("sbatch", "--parsable", *TWO_TASKS, ROOT / "scripts" / "job.sbatch", *settings).strip()

    wait_for(lambda: runs.steps(run, "medusa") or job_state(job_id) == "FAILED", seconds=600)
    execute("scancel", "--signal=USR1", job_id)
    wait_for(lambda: job_state(job_id) not in ("RUNNING", "COMPLETING"))

    assert "medusa is saved at step" in (tmp_path / f"specalign-{job_id}.log").read_text()
    assert "on 2 rank(s)" in runs.manifest(run, "medusa")["strategy"]
    assert not list(tmp_path.glob("scratch/*"))


def test_a_sweep_shares_one_corpus(base, tmp_path):
    run = tmp_path / "run"
    sweep = ["stage=medusa", "medusa.num_heads=1,2", "name=m${medusa.num_heads}", "train.max_steps=2"]
    execute(*SUBMITIT, f"run_dir={run}", *base, *sweep)

    assert runs.manifest(run, "m1")["recipe"]["medusa.num_heads"] == 1
    assert runs.manifest(run, "m2")["recipe"]["medusa.num_heads"] == 2
    printed = "".join(path.read_text() for path in run.glob("slurm/*/*.out"))
    assert printed.count("generate: 24 answers") == 1
    assert printed.count("reusing the corpus") == 1


@pytest.mark.exhaustive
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
        log_file = wait_for(lambda: next(run.glob("slurm/*/*_log.out"), None))
        job_id = log_file.parent.name
        # submitit has SLURM send USR2 shortly before the time limit.
        interrupt_when_training(run, job_id, ["scancel", "--signal=USR2", job_id])
        assert launcher.wait(timeout=240) == 0
    finally:
        launcher.kill()

    assert job_field(job_id, "Restarts") == "1"
    assert "zero3 on 2 rank" in runs.manifest(run, "medusa", step=600)["strategy"]


def test_a_mistake_in_a_job_reaches_the_terminal(base, tmp_path):
    result = subprocess.run([*SUBMITIT, *base, "stage=distill"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Set draft.model" in result.stderr
    assert "Traceback" not in result.stderr


def test_stages_as_dependent_jobs(base, tmp_path):
    run = tmp_path / "run"
    settings = [f"run_dir={run}", *base, "train.max_steps=2", "eval.max_new_tokens=4", "tracker=none"]
    environment = os.environ | {"METHODS": "eagle medusa"}
    printed = execute(ROOT / "scripts" / "submit_stages.sh", "--cpus-per-task=1", *settings, env=environment)

    last_job_id = printed.split()[0]
    wait_for(lambda: job_state(last_job_id) in ("COMPLETED", "FAILED", "CANCELLED"))
    assert sorted(path.name for path in (run / "export").iterdir()) == ["eagle", "medusa"]
    assert (run / "report.json").exists()

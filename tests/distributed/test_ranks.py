"""Checks that training on several CPU ranks, with real DeepSpeed, gives the same result as one process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import architectures
import pytest
import rank_worker
import runs
import tiny
import torch
from runs import BIN, ROOT, execute, torchrun
from transformers import AutoModelForCausalLM

from specalign.data.corpus import Corpus
from specalign.distributed.process_group import SINGLE_PROCESS

pytestmark = pytest.mark.slow

RANK_WORKER = ROOT / "tests" / "support" / "rank_worker.py"
SHARD_WORKER = ROOT / "tests" / "support" / "shard_worker.py"
DRAFTER_NAMES = ["distill", "medusa", "eagle", "eagle1", "dspark"]
# Splits each step of 6 examples into three micro-batches.
MICRO_BATCHES = ["train.batch_size=2", "train.accumulation_steps=3"]
OPTIMISER_CLASSES = {"zero2": "DeepSpeedZeroOptimizer", "zero3": "DeepSpeedZeroOptimizer_Stage3"}


@pytest.fixture(scope="module")
def base(zoo, tmp_path_factory):
    """Returns the settings of every run here.

    They give 19 training examples. In steps of 6, an epoch's last step has one example, so a second rank has none.
    """
    folder = tmp_path_factory.mktemp("data")
    data = tiny.write_prompts(folder / "data.jsonl", count=23)
    target = shutil.copytree(zoo.folder("llama"), folder / "target")
    # Many stop tokens, so that answers differ in length.
    tiny.edit_json(target / "generation_config.json", eos_token_id=list(range(2, 16)))

    return [
        f"target.model={target}",
        f"draft.model={zoo.draft('llama')}",
        f"data.path={data}",
        "target.device=cpu",
        "generate.max_new_tokens=16",
        "generate.batch_size=5",
        "eval.max_new_tokens=8",
        "eval.selection_rows=1",
        "train.max_steps=6",
        "train.learning_rate=1e-3",
        "train.weight_decay=0.1",
        "train.optimizer=muon",  # for EAGLE and DSpark; the other methods have AdamW
        "train.loss_vocab_size=100",
        "distill.on_policy_fraction=0.2",
        "dspark.markov_rank=8",
    ]


def commands_for_all_drafters(run, *settings):
    """Returns two commands: one trains EAGLE-1, and the other runs the whole pipeline with the default methods."""
    whole_pipeline = [f"run_dir={run}", *settings]
    train_eagle1 = [*whole_pipeline, "stage=eagle", "name=eagle1", "eagle.variant=eagle1"]
    return [train_eagle1, whole_pipeline]


def run_in_this_process(*commands):
    for command in commands:
        rank_worker.run(command, SINGLE_PROCESS)


def run_on_ranks(num_ranks, *commands):
    return execute(*torchrun(num_ranks), RANK_WORKER, json.dumps(commands))


@pytest.fixture(scope="module")
def reference_run(base, tmp_path_factory):
    """Trains every drafter in one process without gradient accumulation, and returns the run folder."""
    run = tmp_path_factory.mktemp("reference")
    run_in_this_process(*commands_for_all_drafters(run, *base, "train.batch_size=6"))

    examples = Corpus(run / "corpus").examples("train")
    answer_lengths = {sum(example.loss_mask) for example in examples}
    assert len(examples) == 19
    assert len(answer_lengths) > 3
    return run


def assert_same_training(run, reference_run, names):
    """Asserts that `run` trained exactly these drafters, with the curves and the weights of the reference."""
    for name in names:
        for metric in ("train/loss", "train/grad_norm", "validation/loss"):
            expected_curve = runs.curve(reference_run, name, metric)
            tolerance = {"rel": 1e-4} if metric == "train/grad_norm" else {"abs": 1e-4}
            assert len(expected_curve) >= 2
            assert runs.curve(run, name, metric) == pytest.approx(expected_curve, **tolerance), (name, metric)

    weights = runs.weights(run)
    expected_weights = runs.weights(reference_run)
    # A key starts with checkpoints/NAME/.
    assert weights.keys() == {key for key in expected_weights if key.split("/")[1] in names}
    for key, tensor in weights.items():
        # Compare the mean error, because AdamW turns rounding in a gradient near zero into a full-sized update.
        error = tensor.double() - expected_weights[key].double()
        assert error.abs().mean() < 2e-6, key


def deterministic_fields(result):
    """Returns the fields of an evaluation result that must not depend on the number of ranks."""
    keys = ["name", "step", "draft_shape", "matches_plain", "num_tokens"]
    # The adaptive policy's drafts depend on the timings, and on the prompts that its rank has seen.
    if not result["draft_shape"].startswith("auto"):
        keys += ["accepted_length", "acceptance_by_position"]
    return {key: result[key] for key in keys}


def test_accumulation_equals_the_whole_batch(base, reference_run, tmp_path):
    run_in_this_process(*commands_for_all_drafters(tmp_path, *base, *MICRO_BATCHES))
    assert_same_training(tmp_path, reference_run, DRAFTER_NAMES)


@pytest.mark.parametrize(
    ("strategy", "extra"),
    [
        pytest.param("zero2", [], marks=pytest.mark.exhaustive),
        pytest.param("zero3", [], marks=pytest.mark.exhaustive),
        ("zero2", ["train.offload_optimizer=true", "train.packing=true", "train.gradient_checkpointing=true"]),
        ("zero3", ["target.shard=true", "corpus.feature_cache_gb=0.0003", "train.gradient_checkpointing=true"]),
    ],
    ids=["zero2", "zero3", "zero2-offloaded-packed", "zero3-sharded"],
)
def test_two_ranks_equal_one(base, reference_run, tmp_path, strategy, extra):
    commands = commands_for_all_drafters(tmp_path, *base, *MICRO_BATCHES, f"train.strategy={strategy}", *extra)
    run_on_ranks(2, *commands)

    for name in DRAFTER_NAMES:
        description = runs.manifest(tmp_path, name)["strategy"]
        assert re.search(rf"on 2 rank.*DeepSpeedEngine with {OPTIMISER_CLASSES[strategy]}\b", description)
    assert Corpus(tmp_path / "corpus").id == Corpus(reference_run / "corpus").id
    assert_same_training(tmp_path, reference_run, DRAFTER_NAMES)

    wandb_names = [wandb_run["name"] for wandb_run in runs.wandb_runs(tmp_path)]
    assert sorted(wandb_names) == sorted(["generate", "evaluate", *DRAFTER_NAMES])

    # A sharded target is not timed, so it has no speedups and no results for the adaptive draft shape.
    is_sharded = "target.shard=true" in extra
    results = runs.report(tmp_path)["results"]
    expected = runs.report(reference_run)["results"]
    if is_sharded:
        expected = [result for result in expected if not result["draft_shape"].startswith("auto")]
    assert list(map(deterministic_fields, results)) == list(map(deterministic_fields, expected))
    assert {result["speedup"] is None for result in results} == {is_sharded}


@pytest.mark.parametrize("strategy", [pytest.param("zero2", marks=pytest.mark.exhaustive), "zero3"])
def test_two_ranks_tune_a_hybrids_mtp_head_as_one_does(base, tmp_path, strategy):
    target = architectures.make_model(tmp_path / "target", "qwen3_next")
    settings = [*base, *MICRO_BATCHES, "stage=mtp", f"target.model={target}", "draft.model=null"]
    settings += ["mtp.train_experts=true", "train.packing=true", "corpus.feature_cache_gb=0"]
    run_in_this_process([f"run_dir={tmp_path}/one", *settings])
    run_on_ranks(2, [f"run_dir={tmp_path}/two", *settings, f"train.strategy={strategy}", "target.shard=true"])

    assert runs.steps(tmp_path / "two", "mtp") == [0, 3, 6]
    assert_same_training(tmp_path / "two", tmp_path / "one", ["mtp"])


def test_checkpoints_load_without_deepspeed(zoo, base, tmp_path):
    run_on_ranks(1, [f"run_dir={tmp_path}", *base, "train.strategy=zero3", "train.precision=bf16", "tracker=none"])

    code = """
import sys

sys.modules["deepspeed"] = None
from specalign import SpeculativeDecoder

target, *checkpoints = sys.argv[1:]
for checkpoint in checkpoints:
    decoder = SpeculativeDecoder.from_pretrained(target, checkpoint)
    print(decoder.generate([5, 6, 7], max_new_tokens=8).token_ids)
"""
    printed = execute(sys.executable, "-c", code, zoo.folder("llama"), *tmp_path.glob("checkpoints/*/step-6"))
    expected = tiny.reference_answer(zoo.reference("llama"), [5, 6, 7], length=8)
    assert printed.count(str(expected)) == 4


def test_each_rank_holds_at_most_60_percent_of_a_sharded_target(zoo, tmp_path):
    # This model is stored in bf16 and run in fp32, and has an embedding scale that bf16 would round.
    gemma = tiny.make_model(tmp_path / "bf16", "gemma", hidden_size=48, num_hidden_layers=12)
    AutoModelForCausalLM.from_pretrained(gemma, dtype=torch.bfloat16).save_pretrained(gemma)
    models = [zoo.folder("llama"), zoo.folder("adapter"), gemma, "HuggingFaceTB/SmolLM2-360M-Instruct"]

    printed = execute(*torchrun(2), SHARD_WORKER, *models)
    shares = re.findall(r"share ([\d.]+)", printed)
    print(shares)
    assert len(shares) == 8, shares
    assert all(0.25 < float(share) <= 0.6 for share in shares), shares


def test_resuming_on_other_ranks_and_strategies(base, reference_run, tmp_path):
    """Each SIGTERM reaches only one rank. With three ranks, the weights do not split into equal shards."""
    command = [f"run_dir={tmp_path}", *base, "stage=eagle", *MICRO_BATCHES]
    zero2 = [*command, "train.strategy=zero2"]
    zero3 = [*command, "train.strategy=zero3"]

    run_on_ranks(2, ["stop:1:1", *zero3], ["stop:0:2", *zero2])
    assert runs.steps(tmp_path, "eagle") == [1, 2]
    run_in_this_process(["stop:0:3", *command])
    run_on_ranks(3, ["stop:2:4", *zero3, "train.offload_optimizer=true"], zero2)
    assert_same_training(tmp_path, reference_run, ["eagle"])

    # The five commands log to one W&B run.
    logs = [log for log in runs.wandb_runs(tmp_path) if log["name"] == "eagle"]
    assert [len(log["history"]) for log in logs] == [1, 1, 1, 1, 2]
    assert len({log["id"] for log in logs}) == 1


@pytest.mark.parametrize("method", ["medusa", "eagle"], ids=["adamw", "muon"])
def test_a_nan_on_one_rank_skips_the_step_on_all(base, tmp_path, method):
    settings = [*base, f"stage={method}", *MICRO_BATCHES, "tracker=none"]
    run_in_this_process(["nan:0:1", f"run_dir={tmp_path}/single", *settings])
    run_on_ranks(
        2,
        ["nan:1:1", f"run_dir={tmp_path}/zero2", *settings, "train.strategy=zero2"],
        ["nan:1:1", f"run_dir={tmp_path}/zero3", *settings, "train.strategy=zero3"],
    )

    expected_weights = runs.weights(tmp_path / "single")
    for run in (tmp_path / "zero2", tmp_path / "zero3"):
        assert runs.manifest(run, method)["skipped_steps"] == 1
        torch.testing.assert_close(runs.weights(run), expected_weights, atol=1e-4, rtol=0)


def launcher_command(launcher):
    """Returns the start of a command that runs a Python module on two ranks."""
    if launcher == "torchrun":
        return [*torchrun(2), "-m"]
    if launcher == "accelerate":
        address = ["--main_process_ip=127.0.0.1", f"--main_process_port={runs.free_port()}"]
        return [BIN / "accelerate", "launch", "--use_deepspeed", "--num_processes=2", *address, "-m"]
    return [BIN / "deepspeed", "--num_accelerators=2", f"--master_port={runs.free_port()}", "--module"]


@pytest.mark.sample(1)
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed"])
def test_each_launcher_starts_two_ranks(base, reference_run, tmp_path, launcher):
    settings = [f"run_dir={tmp_path}", *base, *MICRO_BATCHES, "stage=export", "name=medusa", "train.strategy=zero2"]
    environment = os.environ | {"LOCAL_SIZE": "2"}
    printed = execute(*launcher_command(launcher), "specalign", *settings, cwd=tmp_path, env=environment)

    assert printed.count("zero2 on 2 rank(s) (DeepSpeedEngine") == 1
    assert_same_training(tmp_path, reference_run, ["medusa"])
    assert (tmp_path / "export" / "medusa" / "model.safetensors").exists()


def start_ranks(environments, settings, prefixes=((), ())):
    """Starts two ranks without a launcher, and returns their processes. A prefix goes before its rank's command."""
    command = [sys.executable, "-m", "specalign", *settings]
    return [
        subprocess.Popen([*prefix, *command], env=environment, stderr=subprocess.PIPE, text=True)
        for prefix, environment in zip(prefixes, environments, strict=True)
    ]


def test_two_ranks_plan_and_spend_a_budget_with_prompts_that_they_write(base, tmp_path):
    settings = [setting for setting in base if not setting.startswith(("train.max_steps", "draft", "distill"))]
    settings += [f"run_dir={tmp_path}", "tracker=none", "methods=[medusa]", *tiny.SHORT_AUDIT]
    run_on_ranks(2, [*settings, "stage=plan", "train.strategy=zero2"], [*settings, "budget=10s"])

    assert json.loads((tmp_path / "plan.json").read_text())["is_measured"]
    assert json.loads((tmp_path / "budget.json").read_text())["phase"] == "finished"
    assert runs.report(tmp_path)["data"]["synthetic_rows"] > 0
    assert "zero2 on 2 rank(s)" in runs.manifest(tmp_path, "medusa")["strategy"]


def test_two_ranks_need_a_strategy(base, tmp_path):
    for rank in start_ranks(runs.rank_variables(2), [f"run_dir={tmp_path}/run", *base]):
        _, stderr = rank.communicate(timeout=120)
        assert "Set train.strategy=zero2 or zero3" in stderr
        assert rank.returncode == 1
    assert not (tmp_path / "run").exists()


def test_a_rank_that_dies_does_not_hang_the_other(base, tmp_path):
    settings = [f"run_dir={tmp_path}", *base, "stage=generate", "generate.batch_size=1", "target.shard=true"]
    survivor, killed = start_ranks(runs.rank_variables(2), settings)
    runs.wait_for(lambda: list(tmp_path.glob(".corpus.partial/answers/*")))
    killed.send_signal(signal.SIGKILL)

    _, stderr = survivor.communicate(timeout=60)
    assert stderr
    assert survivor.returncode == 1


@pytest.fixture
def two_hosts():
    """Creates two network namespaces whose only network is a veth pair named `cable` between them.

    Yields the command prefix that runs a program in each.
    """
    namespaces = [f"specalign-{os.getpid()}-{index}" for index in range(2)]
    first, second = namespaces
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", first], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")

    try:
        execute("ip", "netns", "add", second)
        execute("ip", "-n", first, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for index, namespace in enumerate(namespaces):
            execute("ip", "-n", namespace, "address", "add", f"192.0.2.{index + 1}/24", "dev", "cable")
            for link in ("cable", "lo"):
                execute("ip", "-n", namespace, "link", "set", link, "up")
        yield [["ip", "netns", "exec", namespace] for namespace in namespaces]
    finally:
        for namespace in namespaces:
            subprocess.run(["ip", "netns", "delete", namespace], capture_output=True)


def test_two_hosts_train_together(base, reference_run, tmp_path, two_hosts):
    per_host = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    environments = [variables | per_host for variables in runs.rank_variables(2, host="192.0.2.1")]
    settings = [f"run_dir={tmp_path}", *base, *MICRO_BATCHES]
    settings += ["stage=eagle", "train.strategy=zero3", "target.shard=true"]

    for rank in start_ranks(environments, settings, prefixes=two_hosts):
        _, stderr = rank.communicate(timeout=300)
        assert rank.returncode == 0, stderr
    assert_same_training(tmp_path, reference_run, ["eagle"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
def test_no_gloo_thread_outlives_a_rank(tmp_path):
    """A gloo thread that is still running when Python shuts down may abort the process."""
    script = tmp_path / "rank.py"
    script.write_text("""
import atexit
import pathlib
import sys

def print_gloo_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    count = sum("gloo" in name for name in names)
    sys.stdout.write(f"gloo threads: {count}\\n")

# Exit handlers run in reverse order, so this one runs after specalign's.
atexit.register(print_gloo_threads)

from specalign.distributed.process_group import ProcessGroup

ProcessGroup.join().finish()
print_gloo_threads()
""")
    printed = execute(*torchrun(2), script)

    # Each rank prints twice: some threads while it runs, and none at exit.
    counts = sorted(int(count) for count in re.findall(r"gloo threads: (\d+)", printed))
    assert len(counts) == 4
    assert counts[:2] == [0, 0]
    assert counts[2] > 0

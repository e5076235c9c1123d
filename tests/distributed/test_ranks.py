"""Real DeepSpeed on CPU ranks, against one process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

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
NAMES = ["distill", "medusa", "eagle", "eagle1", "dspark"]
EXTRAS = ["train.loss_vocab_size=100", "distill.on_policy_fraction=0.2", "dspark.markov_rank=8"]
SPLIT = ["train.batch_size=2", "train.accumulation_steps=3"]


@pytest.fixture(scope="module")
def base(zoo, tmp_path_factory):
    """19 training rows in steps of 6: the last step of an epoch has one row, and leaves a rank with none."""
    data = tiny.write_prompts(tmp_path_factory.mktemp("data") / "data.jsonl", 23)
    target = shutil.copytree(zoo.folder("llama"), data.parent / "target")
    # Many stop tokens, so that answers differ in length.
    tiny.edit_json(target / "generation_config.json", eos_token_id=list(range(2, 16)))
    models = [f"target.model={target}", f"draft.model={zoo.draft('llama')}", f"data.path={data}", "target.device=cpu"]
    small = ["generate.max_new_tokens=16", "generate.batch_size=5", "eval.max_new_tokens=8", "eval.selection_rows=1"]
    return [*models, *small, "train.max_steps=6", "train.learning_rate=1e-3", "train.weight_decay=0.1", *EXTRAS]


def everything(run, *settings):
    common = [f"run_dir={run}", *settings]
    return [[*common, "stage=eagle", "name=eagle1", "eagle.variant=eagle1"], common]


def alone(*commands):
    for command in commands:
        rank_worker.run(command, SINGLE_PROCESS)


def on_ranks(count, *commands):
    return execute(*torchrun(count), ROOT / "tests" / "support" / "rank_worker.py", json.dumps(commands))


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    alone(*everything(run, *base, "train.batch_size=6"))
    rows = Corpus(run / "corpus").examples("train")
    assert len(rows) == 19 and len({sum(row.loss_mask) for row in rows}) > 3
    return run


def assert_same_training(run, expected, names):
    for name in names:
        for key in ("train/loss", "train/grad_norm", "validation/loss"):
            assert len(runs.curve(expected, name, key)) >= 2
            tolerance = {"rel": 1e-4} if "norm" in key else {"abs": 1e-4}
            assert runs.curve(run, name, key) == pytest.approx(runs.curve(expected, name, key), **tolerance), (
                name,
                key,
            )
    ours, theirs = runs.weights(run), runs.weights(expected)
    assert ours.keys() == {key for key in theirs if key.split("/")[1] in names}
    for key, tensor in ours.items():
        # AdamW turns rounding in a gradient near zero into a whole step, so a few entries may differ by more.
        assert (tensor.double() - theirs[key].double()).abs().mean() < 2e-6, key


def results(run):
    return json.loads((run / "report.json").read_text())["results"]


def repeatable(result):
    """A schedule depends on the timings, and on the prompts that its rank has seen."""
    acceptance = () if result["draft_shape"] == "auto" else ("accepted_length", "acceptance_by_position")
    return [result[key] for key in ("name", "step", "draft_shape", "matches_plain", "num_tokens", *acceptance)]


def test_accumulation_equals_the_whole_batch(base, whole, tmp_path):
    alone(*everything(tmp_path, *base, *SPLIT))
    assert_same_training(tmp_path, whole, NAMES)


@pytest.mark.parametrize(
    ("strategy", "extra"),
    [
        ("zero2", []),
        ("zero3", []),
        ("zero2", ["train.offload_optimizer=true", "train.packing=true", "train.gradient_checkpointing=true"]),
        ("zero3", ["target.shard=true", "corpus.feature_cache_gb=0.0003", "train.gradient_checkpointing=true"]),
    ],
    ids=["zero2", "zero3", "zero2-offloaded-packed", "zero3-sharded"],
)
def test_two_ranks_equal_one(base, whole, tmp_path, strategy, extra):
    on_ranks(2, *everything(tmp_path, *base, *SPLIT, f"train.strategy={strategy}", *extra))
    optimiser = {"zero2": "DeepSpeedZeroOptimizer", "zero3": "DeepSpeedZeroOptimizer_Stage3"}[strategy]
    for name in NAMES:
        assert re.search(rf"on 2 rank.*DeepSpeedEngine with {optimiser}\b", runs.manifest(tmp_path, name)["strategy"])
    assert Corpus(tmp_path / "corpus").id == Corpus(whole / "corpus").id
    assert_same_training(tmp_path, whole, NAMES)
    assert sorted(run["name"] for run in runs.wandb_runs(tmp_path)) == sorted(["generate", "evaluate", *NAMES])
    # A sharded target is not timed, so it has no scheduled shapes.
    expected = [r for r in results(whole) if r["draft_shape"] != "auto" or "target.shard=true" not in extra]
    assert list(map(repeatable, results(tmp_path))) == list(map(repeatable, expected))
    assert {r["speedup"] is None for r in results(tmp_path)} == {"target.shard=true" in extra}


def test_checkpoints_load_without_deepspeed(zoo, base, tmp_path):
    on_ranks(1, [f"run_dir={tmp_path}", *base, "train.strategy=zero3", "train.precision=bf16", "tracker=none"])
    code = (
        "import sys; sys.modules['deepspeed'] = None\n"
        "from specalign import SpeculativeDecoder\n"
        "for folder in sys.argv[2:]:\n"
        "    print(SpeculativeDecoder.from_pretrained(sys.argv[1], folder).generate([5, 6, 7], 8).token_ids)"
    )
    printed = execute(sys.executable, "-c", code, zoo.folder("llama"), *tmp_path.glob("checkpoints/*/step-6"))
    assert printed.count(str(tiny.reference_answer(zoo.reference("llama"), [5, 6, 7], 8))) == 4


def test_each_rank_holds_at_most_60_percent_of_a_sharded_target(zoo, tmp_path):
    # Stored in bf16 and run in fp32, with an embedding scale that bf16 would round.
    narrow = tiny.make_model(tmp_path / "bf16", "gemma", hidden_size=48, num_hidden_layers=12)
    AutoModelForCausalLM.from_pretrained(narrow, dtype=torch.bfloat16).save_pretrained(narrow)
    folders = [zoo.folder("llama"), zoo.folder("adapter"), narrow, "HuggingFaceTB/SmolLM2-360M-Instruct"]
    shares = re.findall(
        r"share ([\d.]+)",
        execute(*torchrun(2), ROOT / "tests" / "support" / "shard_worker.py", *folders),
    )
    print(shares)
    assert len(shares) == 8 and all(0.25 < float(share) <= 0.6 for share in shares), shares


def test_resuming_on_other_ranks_and_strategies(base, whole, tmp_path):
    """A signal reaches one rank only. Three ranks do not divide the sizes of the weights."""
    command = [f"run_dir={tmp_path}", *base, "stage=eagle", *SPLIT]
    on_ranks(2, ["stop:1:1", *command, "train.strategy=zero3"], ["stop:0:2", *command, "train.strategy=zero2"])
    assert runs.steps(tmp_path, "eagle") == [1, 2]
    alone(["stop:0:3", *command])
    offloaded = ["train.strategy=zero3", "train.offload_optimizer=true"]
    on_ranks(3, ["stop:2:4", *command, *offloaded], [*command, "train.strategy=zero2"])
    assert_same_training(tmp_path, whole, ["eagle"])
    logged = [run for run in runs.wandb_runs(tmp_path) if run["name"] == "eagle"]
    assert [len(run["history"]) for run in logged] == [1, 1, 1, 1, 2] and len({run["id"] for run in logged}) == 1


def test_a_nan_on_one_rank_skips_the_step_on_all(base, tmp_path):
    command = [*base, "stage=medusa", *SPLIT, "tracker=none"]
    alone(["nan:0:1", f"run_dir={tmp_path}/single", *command])
    strategies = ("zero2", "zero3")
    on_ranks(2, *(["nan:1:1", f"run_dir={tmp_path}/{s}", *command, f"train.strategy={s}"] for s in strategies))
    for strategy in strategies:
        assert runs.manifest(tmp_path / strategy, "medusa")["skipped_steps"] == 1
        torch.testing.assert_close(
            runs.weights(tmp_path / strategy), runs.weights(tmp_path / "single"), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed"])
def test_each_launcher_starts_two_ranks(base, whole, tmp_path, launcher):
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={runs.free_port()}"]
    start = {
        "torchrun": [*torchrun(2), "-m"],
        "accelerate": [BIN / "accelerate", "launch", "--use_deepspeed", "--num_processes=2", *address, "-m"],
        "deepspeed": [BIN / "deepspeed", "--num_accelerators=2", f"--master_port={runs.free_port()}", "--module"],
    }[launcher]
    settings = [f"run_dir={tmp_path}", *base, *SPLIT, "stage=export", "name=medusa", "train.strategy=zero2"]
    printed = execute(*start, "specalign", *settings, cwd=tmp_path, env=os.environ | {"LOCAL_SIZE": "2"})
    assert printed.count("zero2 on 2 rank(s) (DeepSpeedEngine") == 1
    assert_same_training(tmp_path, whole, ["medusa"])
    assert (tmp_path / "export" / "medusa" / "model.safetensors").exists()


def start_ranks(variables, settings, prefixes=((), ())):
    command = [sys.executable, "-m", "specalign", *settings]
    options = {"stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*p, *command], env=env, **options) for p, env in zip(prefixes, variables, strict=True)]


def test_two_ranks_need_a_strategy(base, tmp_path):
    for rank in start_ranks(runs.rank_variables(2), [f"run_dir={tmp_path}/run", *base]):
        assert "Set train.strategy=zero2 or zero3" in rank.communicate(timeout=120)[1] and rank.returncode == 1
    assert not (tmp_path / "run").exists()


def test_a_rank_that_dies_does_not_hang_the_other(base, tmp_path):
    settings = [f"run_dir={tmp_path}", *base, "stage=generate", "generate.batch_size=1", "target.shard=true"]
    first, second = start_ranks(runs.rank_variables(2), settings)
    runs.wait_for(lambda: list(tmp_path.glob(".corpus.partial/answers/*")))
    second.send_signal(signal.SIGKILL)
    assert first.communicate(timeout=60)[1] and first.returncode == 1


@pytest.fixture
def two_hosts():
    """Two network namespaces with a cable between them, and no other network."""
    names = [f"specalign-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        execute("ip", "netns", "add", names[1])
        execute(
            "ip", "-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1]
        )
        for index, name in enumerate(names):
            execute("ip", "-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "cable")
            for link in ("cable", "lo"):
                execute("ip", "-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_train_together(base, whole, tmp_path, two_hosts):
    own = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    variables = [shared | own for shared in runs.rank_variables(2, "192.0.2.1")]
    settings = [f"run_dir={tmp_path}", *base, *SPLIT, "stage=eagle", "train.strategy=zero3", "target.shard=true"]
    for host in start_ranks(variables, settings, two_hosts):
        printed = host.communicate(timeout=300)[1]
        assert host.returncode == 0, printed
    assert_same_training(tmp_path, whole, ["eagle"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
def test_no_gloo_thread_outlives_a_rank(tmp_path):
    """One that is still running when Python shuts down may abort the process."""
    (tmp_path / "rank.py").write_text("""
import atexit, pathlib, sys
def count():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    sys.stdout.write(f"gloo threads: {sum('gloo' in name for name in names)}\\n")
atexit.register(count)
from specalign.distributed.process_group import ProcessGroup
ProcessGroup.join().finish()
count()
""")
    counts = sorted(map(int, re.findall(r"gloo threads: (\d+)", execute(*torchrun(2), tmp_path / "rank.py"))))
    assert counts[:2] == [0, 0] and len(counts) == 4 and counts[2] > 0

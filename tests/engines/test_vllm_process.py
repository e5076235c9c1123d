"""Starting, watching and stopping the server of `target.engine=vllm`, with a stand-in for vLLM, and dividing GPUs."""

import os
import shlex
import signal
import sys

import pytest
import runs
import tiny

from specalign import UserError
from specalign.distributed.process_group import SINGLE_PROCESS
from specalign.engines.settings import VllmSettings
from specalign.engines.vllm.gpus import NodeGpus, choose_server_gpus
from specalign.engines.vllm.hidden_states import discard_states
from specalign.engines.vllm.scratch import ScratchFolder
from specalign.engines.vllm.service import Purpose, VllmService
from specalign.target.hidden_states import FINAL_LAYER_ID

FAKE_VLLM = shlex.join([sys.executable, str(runs.ROOT / "tests" / "support" / "fake_vllm.py")])


@pytest.fixture
def make_service(zoo, tmp_path):
    services = []

    def make(**options):
        values = tiny.defaults("config.yaml")["vllm"] | {"command": FAKE_VLLM, "scratch": str(tmp_path / "scratch")}
        target = zoo.target("llama")
        settings = VllmSettings(**values | options)
        services.append(VllmService(settings, target.source, target.placement, SINGLE_PROCESS, tmp_path / "logs"))
        return services[-1]

    yield make
    for service in services:
        service.stop()


def state_of(endpoint):
    return endpoint.connect(timeout_seconds=10, concurrency=1).json("state")


def test_a_server_is_reused_while_it_suits_and_leaves_nothing_behind(make_service, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    service = make_service(args="--dtype bfloat16 --chat-template 'a b'")

    first = state_of(service.provide(Purpose.ANSWER, [FINAL_LAYER_ID, 3, 1], num_tokens=100))
    arguments = " ".join(first["arguments"])
    assert '"eagle_aux_hidden_state_layer_ids": [1, 3, 4]' in arguments and "--host 127.0.0.1" in arguments
    assert "float32" not in arguments and "a b" in first["arguments"]
    assert not {"RANK", "TORCHELASTIC_USE_AGENT_STORE", "PYTORCH_ALLOC_CONF"} & first["variables"].keys()

    # SLURM sends its warning to every process of the job.
    os.killpg(os.getpgid(first["pids"][0]), signal.SIGUSR1)
    assert state_of(service.provide(Purpose.TRAIN, [1, FINAL_LAYER_ID], num_tokens=5)) == first

    second = state_of(service.provide(Purpose.TRAIN, [2, FINAL_LAYER_ID], num_tokens=5))
    runs.wait_for(lambda: runs.have_ended(first["pids"]), seconds=10)
    with pytest.raises(UserError, match="takes 100 tokens in a request, and this run needs 101"):
        service.provide(Purpose.TRAIN, [2], num_tokens=101)

    service.stop()
    runs.wait_for(lambda: runs.have_ended(second["pids"]), seconds=10)
    assert not list((tmp_path / "scratch").iterdir())


def test_a_killed_command_takes_its_server_and_its_scratch_files_along(make_service, tmp_path):
    reader, writer = os.pipe()
    service = make_service()
    command_pid = os.fork()
    if command_pid == 0:
        try:
            pids = state_of(service.provide(Purpose.ANSWER, [FINAL_LAYER_ID], num_tokens=5))["pids"]
            os.write(writer, " ".join(map(str, pids)).encode())
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    os.close(writer)
    pids = list(map(int, os.read(reader, 100).split()))
    os.waitpid(command_pid, 0)
    assert len(pids) == 2
    runs.wait_for(lambda: runs.have_ended(pids) and not list((tmp_path / "scratch").iterdir()), seconds=30)


def test_a_dead_server_is_named_as_the_cause_and_its_worker_is_ended(make_service):
    endpoint = make_service().provide(Purpose.ANSWER, [], num_tokens=5)
    pids = state_of(endpoint)["pids"]
    with pytest.raises(UserError, match=r"^another cause$"), endpoint.explaining_failure():
        raise UserError("another cause")

    os.kill(pids[0], signal.SIGKILL)
    runs.wait_for(lambda: runs.have_ended(pids), seconds=10)
    with pytest.raises(UserError, match=r"(?s)vLLM has stopped.*code -9.*resumes"), endpoint.explaining_failure():
        state_of(endpoint)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ["--fail"]}, r"(?s)did not start.*no room for the KV cache.*code 3"),
        ({"args": ["--never-ready"], "startup_minutes": 0.01}, "vllm.startup_minutes"),
    ],
)
def test_a_server_that_does_not_start_is_quoted(make_service, options, message):
    with pytest.raises(UserError, match=message):
        make_service(**options).provide(Purpose.ANSWER, [], num_tokens=5)


def test_only_scratch_folders_that_nobody_uses_are_cleared(tmp_path):
    in_use = ScratchFolder(str(tmp_path))
    abandoned = ScratchFolder(str(tmp_path))
    (abandoned.path / "states.safetensors").touch()
    abandoned._lock.release()  # as the death of its process would
    (tmp_path / "specalign-vllm-notes").mkdir()

    new = ScratchFolder(str(tmp_path))
    assert set(tmp_path.iterdir()) == {in_use.path, new.path, tmp_path / "specalign-vllm-notes"}


def test_a_reply_cannot_have_another_file_deleted(tmp_path):
    for name in ("model.safetensors", "request.safetensors", "request.safetensors.lock"):
        (tmp_path / name).touch()
    for name in ("model.safetensors", "request.safetensors"):
        discard_states({"kv_transfer_params": {"hidden_states_path": str(tmp_path / name)}})
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["vllm.command=no-such-vllm"], "no-such-vllm is not a program"),
        (["vllm.args=[--port,80]"], "sets --port itself"),
        (["vllm.args='--speculative_config.method=ngram'"], "sets --speculative-config itself"),
        (["vllm.args=[--hf-token,secret]"], "Put the token in HF_TOKEN"),
        (["vllm.args=[-pp,2]"], "pipeline parallelism"),
        (["vllm.layer_ids=[1]"], "describes the server at vllm.url"),
        (["target.engine=transformers", "vllm.url=http://127.0.0.1:1"], "needs target.engine=vllm"),
        (["target.engine=sglang"], "Choose one of: transformers, vllm"),
        (["stage=all", "methods=[medusa]"], "runs none of: medusa"),
        (["target.model={adapter}"], "Merge it"),
        (["target.model={gemma2}"], "no hidden states of a gemma2"),
    ],
)
def test_a_mistake_is_refused_before_any_work(zoo, tmp_path, settings, message):
    folders = {family: zoo.folder(family) for family in ("llama", "adapter", "gemma2")}
    common = ["stage=eagle", "target.model={llama}", "target.engine=vllm", "vllm.command=sh", "data.max_rows=5"]
    with pytest.raises(UserError, match=message):
        tiny.command(f"run_dir={tmp_path}/run", *[setting.format(**folders) for setting in [*common, *settings]])
    assert not (tmp_path / "run").exists()


def test_a_run_folder_cannot_name_the_program_to_run(zoo, tmp_path):
    settings = [f"run_dir={tmp_path}", f"target.model={zoo.folder('llama')}", "stage=generate", "data.max_rows=3"]
    tiny.command(*settings, "generate.max_new_tokens=1", "vllm.command=other", "vllm.args=[--flag]")
    assert "vllm." not in (tmp_path / "run.json").read_text() + (tmp_path / "corpus" / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("num_gpus", "num_ranks", "weight_gb", "flags", "purpose", "expected"),
    [
        (8, 4, 141, "", Purpose.TRAIN, "4,5,6,7 --tensor-parallel-size 4"),
        (8, 4, 141, "", Purpose.ANSWER, "0,1,2,3,4,5,6,7 --tensor-parallel-size 4 --data-parallel-size 2 {idle}"),
        (8, 4, 141, "", Purpose.MEASURE, "0,1,2,3 --tensor-parallel-size 4 {idle}"),
        (8, 5, 16, "", Purpose.TRAIN, "5,6,7 --tensor-parallel-size 1 --data-parallel-size 3"),
        (8, 2, 141, "-tp 2 --quantization fp8", Purpose.TRAIN, "2,3,4,5,6,7 --data-parallel-size 3"),
        (8, 4, 141, "--data-parallel-size=4 -tp 1 --enable-expert-parallel", Purpose.TRAIN, "4,5,6,7"),
        (1, 1, 16, "", Purpose.TRAIN, "0 --tensor-parallel-size 1 --gpu-memory-utilization 0.35"),
        (1, 1, 16, "", Purpose.ANSWER, "0 --tensor-parallel-size 1 {idle}"),
    ],
)
def test_a_nodes_gpus_are_divided(num_gpus, num_ranks, weight_gb, flags, purpose, expected):
    node = NodeGpus([str(index) for index in range(num_gpus)], 80e9, used_by_ranks=range(num_ranks))
    options = {"ranks_train": purpose is Purpose.TRAIN, "replicate": purpose is not Purpose.MEASURE}
    gpus = choose_server_gpus(node, weight_gb * 1e9, flags.split(), **options)
    assert " ".join(
        [",".join(gpus.names), *(f"{name} {value}" for name, value in gpus.flags.items())]
    ) == expected.format(idle="--gpu-memory-utilization 0.85")
    assert gpus.is_shared == ("--gpu-memory-utilization" in expected)


@pytest.mark.parametrize(("flags", "message"), [(["-tp", "4"], "asks for 4 GPUs, and vLLM has 1"), ([], "do not fit")])
def test_a_server_that_needs_the_ranks_gpus_is_refused(flags, message):
    node = NodeGpus(list("01234567"), 80e9, used_by_ranks=range(7))
    with pytest.raises(UserError, match=message):
        choose_server_gpus(node, 141e9, flags, ranks_train=True, replicate=True)

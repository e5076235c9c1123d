"""Runs the target in real vLLM, and compares the corpus and the training with those of transformers.

The environment variable KILLS sets the number of kills in the exhaustive test.
"""

import os
import random
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import real_vllm
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.engines.vllm.service import extraction_flags
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.source import ModelSource

pytestmark = [pytest.mark.slow, real_vllm.needs_vllm]

SMOLLM_MLP_SHAPE = (1536, 576)
# The cache holds some of the six training rows, so training reads both the store and the server.
SMOLLM = [
    "stage=eagle",
    "target.model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "target.device=cpu",
    "data.max_rows=8",
    "generate.max_new_tokens=6",
    "corpus.feature_cache_gb=0.0015",
    "train.precision=fp32",  # bf16, the default on some CPUs, magnifies the rounding in which two engines differ
    "train.batch_size=2",
    "train.max_steps=8",
    "train.save_every=4",
    "eagle.vocab_size=2048",
    "eagle.mlp_width=128",
    "tracker=wandb",
]


@pytest.fixture(scope="module")
def with_transformers(tmp_path_factory):
    run = tmp_path_factory.mktemp("transformers")
    with tiny.loaded_shapes() as shapes:
        tiny.command(f"run_dir={run}", *SMOLLM)
    assert SMOLLM_MLP_SHAPE in shapes
    return run


def assert_same_corpus_and_curve(run, reference):
    assert Corpus(run / "corpus").id == Corpus(reference / "corpus").id
    assert Corpus(run / "corpus").manifest.answered_by == "vLLM"
    for metric, num_points in (("train/loss", 8), ("validation/loss", 2)):
        curve = runs.curve(run, "eagle", metric)
        expected = runs.curve(reference, "eagle", metric)
        print(metric, "differs by at most", max(abs(curve[step] - expected[step]) for step in expected))
        assert len(expected) == num_points and curve == pytest.approx(expected, abs=1e-3)


def test_one_rank_trains_as_with_transformers_and_loads_no_decoder_layer(with_transformers, tmp_path, caplog):
    with tiny.loaded_shapes() as shapes:
        tiny.command(f"run_dir={tmp_path}", *SMOLLM, *real_vllm.settings(), f"vllm.scratch={tmp_path}/scratch")
    assert SMOLLM_MLP_SHAPE not in shapes
    assert_same_corpus_and_curve(tmp_path, with_transformers)

    assert re.search("cached for [1-5] rows, and recomputed for the rest by vLLM", caplog.text)
    assert len(list(tmp_path.glob("vllm/*.log"))) == 1
    assert not list(tmp_path.glob("scratch/*"))


@contextmanager
def two_ranks(run, settings):
    """Starts two ranks as srun would, and yields them with the file that has their output."""
    run.mkdir(exist_ok=True)
    log_path = run / "ranks.log"
    command = [sys.executable, "-m", "specalign", f"run_dir={run}", "train.strategy=zero2", *settings]
    with log_path.open("w") as log:
        ranks = [psutil.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT) for env in runs.rank_variables(2)]
    try:
        yield ranks, log_path
    finally:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()


def finish(run, settings):
    with two_ranks(run, settings) as (ranks, log_path):
        assert [rank.wait(900) for rank in ranks] == [0, 0], log_path.read_text()[-4000:]
    return log_path.read_text()


def server_processes(rank):
    """Returns the supervisor, vLLM's API server, and then its workers. There are none before it starts."""
    supervisors = [child for child in rank.children() if any("supervisor" in word for word in child.cmdline())]
    return [*supervisors, *supervisors[0].children(recursive=True)] if supervisors else []


def test_two_ranks_train_as_with_transformers_through_the_servers_death(with_transformers, tmp_path):
    settings = [*SMOLLM, *real_vllm.settings()]
    with two_ranks(tmp_path, settings) as (ranks, log_path):
        runs.wait_for(lambda: runs.steps(tmp_path, "eagle") or ranks[0].poll() is not None, seconds=900)
        assert ranks[0].poll() is None, log_path.read_text()[-4000:]
        processes = server_processes(ranks[0])
        processes[1].kill()
        assert all(rank.wait(120) for rank in ranks)

    assert "error: vLLM has stopped" in log_path.read_text() and "Traceback" not in log_path.read_text()
    runs.wait_for(lambda: runs.have_ended(process.pid for process in processes), seconds=30)

    assert f"resuming from step {runs.steps(tmp_path, 'eagle')[-1]}" in finish(tmp_path, settings)
    assert "zero2 on 2 rank(s)" in runs.manifest(tmp_path, "eagle")["strategy"]
    assert_same_corpus_and_curve(tmp_path, with_transformers)


def test_a_budget_has_vllm_write_prompts_and_answers_with_one_server(tmp_path):
    target = real_vllm.make_target(tmp_path / "target")
    settings = [f"run_dir={tmp_path}/run", f"target.model={target}", "generate.max_new_tokens=4", "data.describe=SQL"]
    tiny.command(*settings, *real_vllm.settings(), "stage=eagle", "budget=1s", "data.synthetic_rows=5")

    assert Corpus(tmp_path / "run/corpus").manifest.num_synthetic_rows == 5
    assert runs.steps(tmp_path / "run", "eagle")
    assert len(list(tmp_path.glob("run/vllm/*.log"))) == 1


def test_a_running_server_is_used_and_a_wrong_one_is_refused(tmp_path, monkeypatch):
    target = real_vllm.make_target(tmp_path / "target")
    other_norm = shutil.copytree(target, tmp_path / "other-norm")
    tensors = load_file(target / "model.safetensors")
    tensors["model.norm.weight"] *= 1.05
    save_file(tensors, other_norm / "model.safetensors", metadata={"format": "pt"})

    def train(name, *settings):
        common = ["stage=eagle", "data.max_rows=5", "generate.max_new_tokens=4", "train.max_steps=2"]
        tiny.command(f"run_dir={tmp_path / name}", f"target.model={target}", *common, *settings)
        return runs.manifest(tmp_path / name, "eagle")["validation"]["loss"]

    flags = extraction_flags(ModelSource.find(str(target)), [1, 2, 3, FINAL_LAYER_ID], str(tmp_path / "states"))
    with real_vllm.serving(["serve", str(target), *flags], tmp_path) as server:
        monkeypatch.setenv("SPECALIGN_API_KEY", server.key)
        url = ["target.engine=vllm", f"vllm.url={server.url}"]

        in_vllm = train("vllm", *url, "eagle.layers=[1,3]", "vllm.layer_ids=[1,2,3,4]", "corpus.feature_cache_gb=0")
        assert in_vllm == pytest.approx(train("transformers", "eagle.layers=[1,3]"), abs=1e-3)

        with pytest.raises(UserError, match=r"(?s)not those needed.*layer_ids\": \[1, 3, 4\]"):
            train("other-layers", *url, "eagle.layers=[1,3]", "methods=[eagle]")
        with pytest.raises(UserError, match="do not give its own log-probabilities"):
            train("other-norm", *url, "eagle.layers=[1,2,3]", "methods=[eagle]", f"target.model={other_norm}")
        assert not list(tmp_path.glob("states/*"))


@pytest.mark.exhaustive
def test_kills_of_the_server_or_a_rank_end_with_the_same_weights(tmp_path):
    # vLLM's rounding depends on a request's batch and on its prefix cache, so bit-equal weights need neither.
    settings = real_vllm.settings("--max-num-seqs", "1", "--no-enable-prefix-caching")
    settings += [f"target.model={real_vllm.make_target(tmp_path / 'target')}", "target.device=cpu", "tracker=none"]
    settings += [f"vllm.scratch={tmp_path}/scratch", "vllm.concurrency=2", "stage=eagle", "data.max_rows=40"]
    settings += ["generate.max_new_tokens=12", "generate.temperature=1", "corpus.feature_cache_gb=0.001"]
    settings += ["train.max_steps=200", "train.save_every=100", "train.save_minutes=0.01"]

    expected = tmp_path / "uninterrupted"
    finish(expected, settings)
    last_weights = "checkpoints/eagle/step-200/model.safetensors"
    work_seconds = (expected / last_weights).stat().st_mtime - (expected / "corpus/manifest.json").stat().st_mtime

    run = tmp_path / "killed"
    num_kills = int(os.environ.get("KILLS", 10))
    rng = random.Random(0)
    for index in range(num_kills):
        with two_ranks(run, settings) as (ranks, log_path):
            # The second kill lands while the server starts, and the others in generating or training.
            marker = (
                "Starting vLLM" if index == 1 else "trained weights" if (run / "corpus").exists() else "after 4 rows"
            )
            runs.wait_for(lambda marker=marker: marker in log_path.read_text(), seconds=600)
            time.sleep(1 + rng.random() * 1.2 * work_seconds / num_kills)

            processes = server_processes(ranks[0])
            victims = {"the API server": processes[1], "rank 0": ranks[0], "the engine": processes[-1]}
            victims["rank 1"] = ranks[1]
            name, victim = list(victims.items())[index % len(victims)]
            victim.kill()
            assert [rank.wait(900) for rank in ranks] != [0, 0], "the kill came after the end"

        runs.wait_for(lambda processes=processes: runs.have_ended(process.pid for process in processes), seconds=60)
        print(f"Killed {name}; corpus: {(run / 'corpus').exists()}; checkpoints: {runs.steps(run, 'eagle')}")

    finish(run, settings)
    assert Corpus(run / "corpus").id == Corpus(expected / "corpus").id
    torch.testing.assert_close(load_file(run / last_weights), load_file(expected / last_weights), rtol=0, atol=0)
    assert not list(tmp_path.glob("scratch/*"))


@pytest.mark.exhaustive
def test_logits_that_are_not_finite_stop_generate(tmp_path):
    target = real_vllm.make_target(tmp_path / "target")
    tiny.edit_json(target / "config.json", tie_word_embeddings=False)
    tensors = load_file(target / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"][tiny.make_ascii_tokenizer().convert_tokens_to_ids("~")] = torch.inf
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})

    (tmp_path / "data.txt").write_text("a\nb\nc ~\nd\n")
    settings = [f"data.path={tmp_path}/data.txt", "generate.max_new_tokens=4", "corpus.feature_cache_gb=0"]
    with pytest.raises(UserError, match=r"The prompt at line 3: .* NaN or infinite") as error:
        tiny.command(
            f"run_dir={tmp_path}/run", f"target.model={target}", "stage=generate", *settings, *real_vllm.settings()
        )
    print(error.value)

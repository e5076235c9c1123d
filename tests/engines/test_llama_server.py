"""llama.cpp's server, on loopback: it writes a corpus, and runs the exports."""

import os
import re
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest
import runs
import tiny
from safetensors.torch import load_file

from specalign import SpeculativeDecoder, UserError
from specalign.data.corpus import Corpus
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.gguf_file import write_gguf
from specalign.engines.meters import MetricsClient
from specalign.target.source import ModelSource
from specalign.utils.files import read_json

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]
KEY = "local-test-key"
EXACT = ["--flash-attn", "off", *(word for flag in ("ctk", "ctv", "ctkd", "ctvd") for word in (f"-{flag}", "f32"))]


@contextmanager
def serving(target, folder, command=("llama-server", "--model", "target.gguf"), **environment):
    if not (folder / "target.gguf").exists():
        weights = read_json(target / "config.json"), load_file(target / "model.safetensors")
        write_gguf(folder / "target.gguf", *weights, ModelSource.find(str(target)))
    port = runs.free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "2", "--ctx-size", "512"]
    with (folder / f"{port}.log").open("w") as log:
        process = subprocess.Popen(
            [*command, *options, *EXACT], stdout=log, stderr=log, cwd=folder, env=os.environ | environment
        )

    def is_ready():
        assert process.poll() is None, (folder / f"{port}.log").read_text()[-3000:]
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health")
        except OSError:
            return False

    try:
        runs.wait_for(is_ready, 60)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def url(zoo, tmp_path):
    with serving(zoo.exported()[1], tmp_path, LLAMA_API_KEY=KEY) as url:
        yield url


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": False, "vocab_size": 288}),
        ("llama", {"rope_parameters": tiny.LLAMA3 | {"rope_theta": 100.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_our_gguf_answers_as_transformers_does(tmp_path, family, options):
    folder = tiny.make_model(tmp_path / "model", family, tokenizer=tiny.make_ascii_tokenizer(), **options)
    reference = tiny.AutoModelForCausalLM.from_pretrained(folder)
    with serving(folder, tmp_path) as url:
        for prompt in tiny.random_prompts(2):
            answer = MetricsClient(url, None, 60).answer(prompt, 24, SamplingParams(), (), 0, DraftShape.chain(1))
            assert answer.token_ids == tiny.reference_answer(reference, prompt, 24)


def test_the_distilled_export_is_accepted_as_in_our_decoder(zoo, tmp_path, capsys):
    run, target = shutil.copytree(zoo.exported()[0], tmp_path / "run"), zoo.exported()[1]
    command = runs.card_command(zoo.exported()[0] / "export" / "distill", "llama.cpp")
    common = [f"run_dir={run}", "stage=evaluate", "name=distill", "serve=llamacpp", "eval.max_new_tokens=48"]
    common += [f"eval.path={tiny.write_prompts(tmp_path / 'eval.jsonl', 16, 'Riddle')}"]
    with serving(target, tmp_path, command) as drafting, serving(target, tmp_path) as plain:
        with pytest.raises(UserError, match="drafted nothing"):
            tiny.command(*common, f"eval.server.url={plain}")
        tiny.command(*common, f"eval.server.url={drafting}", f"eval.server.plain_url={plain}")
    results = runs.report(run)["results"]
    theirs = results[-1]
    (ours,) = [r for r in results[:-1] if all(r[key] == theirs[key] for key in ("name", "step", "draft_shape"))]
    assert (ours["backend"], theirs["backend"]) == ("specalign", "llamacpp") and 0.3 < ours["acceptance_rate"] < 0.9
    assert theirs["acceptance_rate"] == pytest.approx(ours["acceptance_rate"], abs=0.05)
    assert theirs["accepted_length"] == pytest.approx(ours["accepted_length"], rel=0.05)
    assert theirs["speedup"] > 0 and min(theirs["matches_plain"], theirs["matches_specalign"]) > 0.8
    assert re.search(r"llama\.cpp +0\.\d\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "length", "first_build"), [("eagle3", 3, 9606), ("dspark", 4, 10467), ("dflash", 4, 10467)]
)
def test_a_hidden_state_drafter_is_accepted_as_in_our_decoder(zoo, tmp_path, name, length, first_build):
    build = int(re.search(r"(?:build |version: )(\d+)(?![\d.])", runs.execute("llama-server", "--version"))[1])
    if 0 < build < first_build:
        pytest.skip(f"needs llama.cpp b{first_build} or later")
    run, target = zoo.exported()
    decoder = SpeculativeDecoder.from_pretrained(target, run / "export" / name, length, device="cpu")
    # Training examples, since a random target's other answers cannot be guessed.
    prompts = [row.prompt_ids for row in Corpus(run / "corpus").examples("train")]
    with serving(target, tmp_path, runs.card_command(run / "export" / name, "llama.cpp")) as url:
        theirs = [
            MetricsClient(url, None, 60).answer(p, 16, SamplingParams(), (), 0, DraftShape.chain(length))
            for p in prompts
        ]
    ours = [decoder.generate(prompt, 16) for prompt in prompts]
    num_rounds = sum((len(answer.token_ids) - 1) / answer.accepted_length for answer in ours)
    assert [answer.token_ids for answer in theirs] == [answer.token_ids for answer in ours]
    assert sum(answer.num_rounds for answer in theirs) == pytest.approx(num_rounds, rel=0.05)
    assert num_rounds < 0.7 * sum(len(answer.token_ids) - 1 for answer in ours)


def test_the_servers_corpus_equals_ours_and_trains(zoo, url, tmp_path, monkeypatch):
    """The tokenizer cannot spell most of its tokens, so no route through text could give these ids."""
    common = [f"target.model={zoo.exported()[1]}", f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl')}"]
    common += ["generate.max_new_tokens=24", "stage=medusa", "train.max_steps=2"]
    served = [f"run_dir={tmp_path}/served", *common, f"generate.server.url={url}", "generate.server.concurrency=4"]
    served += ["generate.server.retries=0"]
    with pytest.raises(UserError, match="refused access"):
        tiny.command(*served)
    monkeypatch.setenv("SPECALIGN_API_KEY", KEY)
    tiny.command(*served)
    tiny.command(f"run_dir={tmp_path}/local", *common)
    theirs, ours = (Corpus(tmp_path / name / "corpus") for name in ("served", "local"))
    assert list(theirs.examples("train")) == list(ours.examples("train")) and theirs.id == ours.id
    assert runs.steps(tmp_path / "served", "medusa") == [1, 2]

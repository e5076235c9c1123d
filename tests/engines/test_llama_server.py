"""Runs our exports in a real llama.cpp server on loopback, and generates a corpus through it."""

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
from transformers import AutoModelForCausalLM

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
PLAIN_COMMAND = ("llama-server", "--model", "target.gguf")
# Keeps attention and the KV caches of both models in fp32, so that greedy output can equal transformers'.
FP32_OPTIONS = ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]


@contextmanager
def serving(target, folder, command=PLAIN_COMMAND, **environment):
    """Converts the target to `folder`/target.gguf, starts llama-server in that folder, and yields the API's URL."""
    gguf_path = folder / "target.gguf"
    if not gguf_path.exists():
        write_gguf(
            gguf_path,
            config=read_json(target / "config.json"),
            tensors=load_file(target / "model.safetensors"),
            target=ModelSource.find(str(target)),
        )

    port = runs.free_port()
    log_path = folder / f"{port}.log"
    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "2", "--ctx-size", "512"]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, *options, *FP32_OPTIONS], stdout=log, stderr=log, cwd=folder, env=os.environ | environment
        )

    def is_ready():
        assert process.poll() is None, log_path.read_text()[-3000:]
        opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener_without_proxy.open(f"http://127.0.0.1:{port}/health")
        except OSError:
            return False

    try:
        runs.wait_for(is_ready, seconds=60)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def greedy_answer(url, prompt, max_new_tokens, draft_length):
    """Returns the server's tokens for a prompt, with its counts."""
    client = MetricsClient(url, model=None, timeout_seconds=60)
    return client.answer(
        prompt, max_new_tokens, sampling=SamplingParams(), stop_ids=(), seed=0, shape=DraftShape.chain(draft_length)
    )


@pytest.fixture
def url(zoo, tmp_path):
    """Serves the target with no drafter, behind an API key."""
    _, target = zoo.exported()
    with serving(target, tmp_path, LLAMA_API_KEY=KEY) as url:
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
    reference = AutoModelForCausalLM.from_pretrained(folder)

    with serving(folder, tmp_path) as url:
        for prompt in tiny.random_prompts(2):
            answer = greedy_answer(url, prompt, max_new_tokens=24, draft_length=1)
            assert answer.token_ids == tiny.reference_answer(reference, prompt, length=24)


def test_the_distilled_export_is_accepted_as_in_our_decoder(zoo, tmp_path, capsys):
    shared_run, target = zoo.exported()
    run = shutil.copytree(shared_run, tmp_path / "run")
    command = runs.card_command(shared_run / "export" / "distill", "llama.cpp")
    prompts = tiny.write_prompts(tmp_path / "eval.jsonl", count=16, prefix="Riddle")
    settings = [
        f"run_dir={run}",
        "stage=evaluate",
        "name=distill",
        "serve=llamacpp",
        "eval.max_new_tokens=48",
        f"eval.path={prompts}",
    ]

    with serving(target, tmp_path, command) as drafting_url, serving(target, tmp_path) as plain_url:
        with pytest.raises(UserError, match="drafted nothing"):
            tiny.command(*settings, f"eval.server.url={plain_url}")
        tiny.command(*settings, f"eval.server.url={drafting_url}", f"eval.server.plain_url={plain_url}")

    *other_results, in_engine = runs.report(run)["results"]
    same_keys = ("name", "step", "draft_shape")
    (in_decoder,) = [result for result in other_results if all(result[key] == in_engine[key] for key in same_keys)]
    assert in_decoder["backend"] == "specalign"
    assert in_engine["backend"] == "llamacpp"

    assert 0.3 < in_decoder["acceptance_rate"] < 0.9
    assert in_engine["acceptance_rate"] == pytest.approx(in_decoder["acceptance_rate"], abs=0.05)
    assert in_engine["accepted_length"] == pytest.approx(in_decoder["accepted_length"], rel=0.05)
    assert in_engine["speedup"] > 0
    assert in_engine["matches_plain"] > 0.8
    assert in_engine["matches_specalign"] > 0.8
    assert re.search(r"llama\.cpp +0\.\d\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "draft_length", "first_build"), [("eagle3", 3, 9606), ("dspark", 4, 10467), ("dflash", 4, 10467)]
)
def test_a_hidden_state_drafter_is_accepted_as_in_our_decoder(zoo, tmp_path, name, draft_length, first_build):
    version = runs.execute("llama-server", "--version")
    build = int(re.search(r"(?:build |version: )(\d+)(?![\d.])", version)[1])
    if 0 < build < first_build:
        pytest.skip(f"needs llama.cpp b{first_build} or later")

    run, target = zoo.exported()
    export = run / "export" / name
    decoder = SpeculativeDecoder.from_pretrained(target, drafter=export, draft_shape=draft_length, device="cpu")
    # Use the training prompts, since a drafter cannot predict a random target's answers to any others.
    prompts = [example.prompt_ids for example in Corpus(run / "corpus").examples("train")]

    with serving(target, tmp_path, runs.card_command(export, "llama.cpp")) as url:
        in_engine = [greedy_answer(url, prompt, max_new_tokens=16, draft_length=draft_length) for prompt in prompts]
    in_decoder = [decoder.generate(prompt, max_new_tokens=16) for prompt in prompts]
    assert [answer.token_ids for answer in in_engine] == [answer.token_ids for answer in in_decoder]

    # An answer's first token comes from the prefill, which is not a round.
    num_decoded_tokens = sum(len(answer.token_ids) - 1 for answer in in_decoder)
    num_rounds = sum((len(answer.token_ids) - 1) / answer.accepted_length for answer in in_decoder)
    assert sum(answer.num_rounds for answer in in_engine) == pytest.approx(num_rounds, rel=0.05)
    assert num_rounds < 0.7 * num_decoded_tokens


def test_the_servers_corpus_equals_ours_and_trains(zoo, url, tmp_path, monkeypatch):
    """Most of these tokens do not survive decoding and encoding, so the corpora match only if the server gives ids."""
    _, target = zoo.exported()
    data = tiny.write_prompts(tmp_path / "data.jsonl")
    common = [
        f"target.model={target}",
        f"data.path={data}",
        "generate.max_new_tokens=24",
        "stage=medusa",
        "train.max_steps=2",
    ]
    through_server = [
        f"run_dir={tmp_path}/served",
        *common,
        f"generate.server.url={url}",
        "generate.server.concurrency=4",
        "generate.server.retries=0",
    ]

    with pytest.raises(UserError, match="refused access"):
        tiny.command(*through_server)
    monkeypatch.setenv("SPECALIGN_API_KEY", KEY)
    tiny.command(*through_server)
    tiny.command(f"run_dir={tmp_path}/local", *common)

    served_corpus = Corpus(tmp_path / "served" / "corpus")
    local_corpus = Corpus(tmp_path / "local" / "corpus")
    assert list(served_corpus.examples("train")) == list(local_corpus.examples("train"))
    assert served_corpus.id == local_corpus.id
    assert runs.steps(tmp_path / "served", "medusa") == [1, 2]

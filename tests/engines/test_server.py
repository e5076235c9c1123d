"""Generating through a server, and handling its faults, against a mock on loopback."""

import json
import logging
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import runs
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.target.runner import ModelRunner

KEY = "sk-never-to-be-seen"


def completion(request, **choice):
    """Builds a reply in vLLM's form. The answer depends on the prompt, so that a mix-up of prompts is detected."""
    ids = [*request["prompt"][-16:-13], tiny.EOS]
    choice = {"token_ids": ids, "prompt_token_ids": request["prompt"], "text": "ab", "finish_reason": "stop"} | choice
    return {"choices": [choice], "usage": {"prompt_tokens": len(request["prompt"]), "completion_tokens": len(ids)}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request | {"key": self.headers["Authorization"]})
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        time.sleep(0.02)
        reply = server.reply(request)
        with server.lock:
            server.in_flight -= 1
        if reply is not None:
            self.send(*reply)

    def send(self, status, body, headers=()):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for header in ({"Content-Length": len(content)} | dict(headers)).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock = threading.Lock()
        server.requests = []
        server.in_flight = 0
        server.max_in_flight = 0
        server.models = ["served"]
        server.reply = lambda request: (200, completion(request))
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(zoo, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECALIGN_API_KEY", KEY)
    data, url = tiny.write_prompts(tmp_path / "data.jsonl"), f"http://127.0.0.1:{server.server_port}"
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", f"data.path={data}", "stage=generate"]
    common += [f"generate.server.{s}" for s in (f"url={url}", "concurrency=3", "retries=5", "backoff_seconds=0.001")]

    def command(*settings):
        tiny.command(*common, *settings)
        corpus = Corpus(tmp_path / "run" / "corpus")
        return [example for split in corpus.manifest.splits for example in corpus.examples(split)]

    return command


def assert_complete(examples):
    assert sorted(example.row_id for example in examples) == list(range(24))
    assert all(
        example.input_ids == [*example.prompt_ids, *example.prompt_ids[-16:-13], tiny.EOS] for example in examples
    )


def test_ids_come_from_the_server_with_bounded_concurrency(generate, server, monkeypatch):
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
    assert_complete(generate("generate.temperature=0.7"))
    assert server.max_in_flight == 3 and len({request["seed"] for request in server.requests}) == 24
    assert {(r["model"], r["temperature"], r["key"]) for r in server.requests} == {("served", 0.7, f"Bearer {KEY}")}


def test_transient_faults_are_retried(generate, server):
    tries = Counter()

    def reply(request):
        tries[request["seed"]] += 1
        if tries[request["seed"]] == 5 and len(tries) == 1:
            time.sleep(1)
        faults = [(429, "busy", {"Retry-After": "0"}), (503, "loading"), None, (200, "{", {"Content-Length": 99})]
        return dict(enumerate(faults, 1)).get(tries[request["seed"]], (200, completion(request)))

    server.reply = reply
    assert_complete(generate("generate.server.timeout_seconds=0.5"))
    assert Counter(tries.values()) == {5: 23, 6: 1}


def test_retries_back_off(generate, server, monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.Retry._sleep_backoff", lambda retry: waits.append(retry.get_backoff_time()))
    server.reply = lambda _: (503, "down")
    with pytest.raises(UserError, match="503 after 6 tries"):
        generate("generate.server.backoff_seconds=1")
    assert [int(wait) for wait in waits] == [0, 2, 4, 8, 16]


def test_an_outage_loses_and_doubles_nothing(generate, server):
    server.reply = lambda request: (200, completion(request)) if len(server.requests) <= 10 else (400, "no")
    with pytest.raises(UserError, match=r"line \d+: .* replied 400"):
        generate("generate.server.concurrency=1")
    server.reply = lambda request: (200, completion(request))
    answered = {r["seed"] for r in server.requests[:10]}
    assert_complete(generate())
    assert sum(request["seed"] in answered for request in server.requests) == 10


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda r: (200, completion(r, token_ids=None)), "allow_text=true"),
        (lambda r: (200, completion(r, token_ids=[5])), "gave the ids of 1 token"),
        (lambda r: (200, completion(r, token_ids=[5, 6, 7, 9999])), "outside the target's vocabulary"),
        (lambda r: (200, completion(r, prompt_token_ids=[0, *r["prompt"]])), "changed the prompt"),
        (lambda r: (200, completion(r, finish_reason="abort")), "gave up"),
        (lambda r: (200, {"choices": []}), "did not reply with a completion"),
        (lambda r: (200, "<html>"), "did not reply with JSON"),
        (lambda r: (401, f"bad key {KEY}"), "Set SPECALIGN_API_KEY"),
        (lambda r: (400, f"you sent Bearer {KEY}"), r"you sent Bearer \[key\]"),
        (lambda r: (307, "", {"Location": "/elsewhere"}), "replied 307"),
    ],
)
def test_a_wrong_server_is_refused_at_the_first_request(generate, server, reply, message):
    server.reply = reply
    with pytest.raises(UserError, match=message) as error:
        generate()
    assert len(server.requests) == 1 and KEY not in str(error.value)


def test_text_is_taken_only_when_allowed_and_says_so(generate, server, caplog, tmp_path):
    server.reply = lambda request: (200, completion(request, token_ids=None))
    examples = generate("generate.server.allow_text=true")
    assert examples[0].input_ids[len(examples[0].prompt_ids) :] == [tiny.NUM_TOKENS - 1, tiny.EOS]
    assert "tokenised again" in caplog.text and "text" in Corpus(tmp_path / "run" / "corpus").manifest.answered_by


def test_a_prompt_that_the_server_refuses_is_left_out_only_when_allowed(generate, server, tmp_path, caplog):
    marker = tiny.make_tokenizer().encode("n 11?", add_special_tokens=False)
    server.reply = lambda r: (500, "bad") if str(marker)[1:-1] in str(r["prompt"]) else (200, completion(r))
    with pytest.raises(UserError, match=r"(?s)at line 12: .*max_failed_rows"):
        generate()
    assert {example.row_id for example in generate("generate.server.max_failed_rows=1")} == set(range(24)) - {11}
    assert Corpus(tmp_path / "run" / "corpus").manifest.left_out == [11] and "line 12 is left out" in caplog.text


def test_several_models_need_a_name(generate, server):
    server.models = ["a", "b"]
    with pytest.raises(UserError, match=r"generate\.server\.model"):
        generate()
    assert_complete(generate("generate.server.model=b"))


def test_a_server_that_is_down_is_named(generate, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match="did not answer after 6 tries"):
        generate()


def test_the_key_reaches_no_file_or_log_and_no_folder_can_ask_for_it(generate, server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    generate("stage=medusa", "train.max_steps=1", "tracker=wandb")
    assert runs.wandb_runs(tmp_path / "run") and KEY not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    remembered = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    planted = remembered | {"generate.server.url": f"http://127.0.0.1:{server.server_port}"}
    tiny.edit_json(tmp_path / "run" / "run.json", settings=planted)
    tiny.command(f"run_dir={tmp_path}/run", "stage=generate", "generate.max_new_tokens=2", "overwrite=true")
    assert len(server.requests) == 24


@pytest.mark.parametrize("url", ["http://me:{key}@127.0.0.1:{port}", "http://127.0.0.1:{port}?k={key}", "{key}"])
def test_a_key_in_the_address_is_refused_without_repeating_it(generate, server, url):
    with pytest.raises(UserError, match=r"generate\.server\.url") as error:
        generate(f"generate.server.url='{url.format(key=KEY, port=server.server_port)}'")
    assert KEY not in str(error.value)

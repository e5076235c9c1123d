"""Checks generating a corpus through a server, and handling its faults, against a mock on loopback."""

import json
import logging
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import runs
import tiny

from specalign import UserError
from specalign.data.corpus import Corpus
from specalign.target.runner import ModelRunner

KEY = "sk-never-to-be-seen"


def answer_to(prompt):
    """Returns the mock's answer. It copies the tokens that tell the prompts apart, so that a mix-up is detected."""
    return [*prompt[-16:-13], tiny.EOS]


def completion(request, **changes):
    """Builds the body of a reply in vLLM's form. `changes` replace fields of its choice."""
    prompt = request["prompt"]
    token_ids = answer_to(prompt)
    choice = {"token_ids": token_ids, "prompt_token_ids": prompt, "text": "ab", "finish_reason": "stop"}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(token_ids)}
    return {"choices": [choice | changes], "usage": usage}


def normal_reply(request):
    return 200, completion(request)


class Handler(BaseHTTPRequestHandler):
    """Lists `server.models`, and answers each completion request with `server.reply(request)`.

    That function returns (status, body), or (status, body, headers), or None to close the connection without a reply.
    """

    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request | {"authorization": self.headers["Authorization"]})
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)

        time.sleep(0.02)  # so that concurrent requests overlap
        reply = server.reply(request)

        with server.lock:
            server.in_flight -= 1
        if reply is not None:
            self.send(*reply)

    def send(self, status, body, headers=()):
        text = body if isinstance(body, str) else json.dumps(body)
        content = text.encode()
        headers = {"Content-Length": len(content)} | dict(headers)

        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Starts the mock server. A test can replace its `reply` and `models`, and read its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock = threading.Lock()
        server.requests = []
        server.in_flight = 0
        server.max_in_flight = 0
        server.models = ["served"]
        server.reply = normal_reply
        server.handle_error = lambda *_: None  # print no traceback when a client has timed out and left

        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(zoo, server, tmp_path, monkeypatch):
    """Generates a corpus of 24 prompts through the mock server, and returns the examples of all its splits."""
    monkeypatch.setenv("SPECALIGN_API_KEY", KEY)
    data = tiny.write_prompts(tmp_path / "data.jsonl")
    common = [
        f"run_dir={tmp_path}/run",
        f"target.model={zoo.folder('llama')}",
        f"data.path={data}",
        "stage=generate",
        f"generate.server.url=http://127.0.0.1:{server.server_port}",
        "generate.server.concurrency=3",
        "generate.server.retries=5",
        "generate.server.backoff_seconds=0.001",
    ]

    def command(*settings):
        tiny.command(*common, *settings)
        corpus = Corpus(tmp_path / "run" / "corpus")
        return [example for split in corpus.manifest.splits for example in corpus.examples(split)]

    return command


def assert_complete(examples):
    """Asserts that every prompt appears once, with the answer that the mock gives to it."""
    assert sorted(example.row_id for example in examples) == list(range(24))
    for example in examples:
        assert example.input_ids == [*example.prompt_ids, *answer_to(example.prompt_ids)]


def test_ids_come_from_the_server_with_bounded_concurrency(generate, server, monkeypatch):
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
    assert_complete(generate("generate.temperature=0.7"))

    assert server.max_in_flight == 3
    assert len({request["seed"] for request in server.requests}) == 24
    for request in server.requests:
        assert request["model"] == "served"
        assert request["temperature"] == 0.7
        assert request["authorization"] == f"Bearer {KEY}"


def test_an_answer_that_the_server_cut_short_names_the_server(generate, server):
    server.reply = lambda request: (200, completion(request, token_ids=[5, 6, 7, 8], finish_reason="length"))
    with pytest.raises(UserError, match=r"127\.0\.0\.1:\d+ cut an answer off after 4 of the 24 tokens"):
        generate("generate.max_new_tokens=24")


@pytest.mark.parametrize(
    ("header", "seconds"), [("3600", 60), ("0.5", 0.5), ("soon", 0), ("Fri, 31 Dec 2100 00:00:00 GMT", 60)]
)
def test_the_wait_that_a_server_asks_for_is_capped_and_logged(generate, server, monkeypatch, caplog, header, seconds):
    waits = []
    monkeypatch.setattr("specalign.engines.connection.time", SimpleNamespace(sleep=waits.append))
    server.reply = lambda request: normal_reply(request) if waits else (429, "busy", {"Retry-After": header})
    assert_complete(generate())
    assert waits == [seconds]
    assert ("asks for a wait of" in caplog.text) == (seconds == 60)


@pytest.mark.parametrize("logprob", [-0.5, None, float("nan")])
def test_a_run_of_token_0_is_kept_only_if_its_logits_are_finite(generate, server, logprob):
    logprobs = {"token_logprobs": [logprob]}
    server.reply = lambda request: (
        200,
        completion(request, token_ids=[0] * 4, finish_reason="length", logprobs=logprobs),
    )
    if logprob == -0.5:
        assert len(generate("generate.max_new_tokens=4")) == 24
    else:
        with pytest.raises(UserError, match="NaN or infinite"):
            generate("generate.max_new_tokens=4")


def test_transient_faults_are_retried(generate, server):
    faults_by_try = {
        1: (429, "busy", {"Retry-After": "0"}),
        2: (503, "loading"),
        3: None,  # the connection closes without a reply
        4: (200, "{", {"Content-Length": 99}),  # the body is cut off
    }
    tries_by_seed = Counter()

    def reply(request):
        tries_by_seed[request["seed"]] += 1
        try_number = tries_by_seed[request["seed"]]
        if try_number in faults_by_try:
            return faults_by_try[try_number]

        # The first prompt's fifth try also times out.
        if try_number == 5 and len(tries_by_seed) == 1:
            time.sleep(1)
        return normal_reply(request)

    server.reply = reply
    assert_complete(generate("generate.server.timeout_seconds=0.5"))
    assert Counter(tries_by_seed.values()) == {5: 23, 6: 1}


def test_retries_back_off(generate, server, monkeypatch):
    waits = []
    monkeypatch.setattr("specalign.engines.connection.time", SimpleNamespace(sleep=waits.append))
    server.reply = lambda _: (503, "down")

    with pytest.raises(UserError, match="503 after 6 tries"):
        generate("generate.server.backoff_seconds=1")
    assert [int(wait) for wait in waits] == [0, 2, 4, 8, 16]


def test_an_outage_loses_and_doubles_nothing(generate, server):
    def fail_after_ten_requests(request):
        return normal_reply(request) if len(server.requests) <= 10 else (400, "no")

    server.reply = fail_after_ten_requests
    with pytest.raises(UserError, match=r"line \d+: .* replied 400"):
        generate("generate.server.concurrency=1")
    answered_seeds = {request["seed"] for request in server.requests[:10]}

    # The second command asks for none of those ten prompts again.
    server.reply = normal_reply
    assert_complete(generate())
    assert sum(request["seed"] in answered_seeds for request in server.requests) == 10


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda request: (200, completion(request, token_ids=None)), "allow_text=true"),
        (lambda request: (200, completion(request, token_ids=[5])), "gave the ids of 1 token"),
        (lambda request: (200, completion(request, token_ids=[5, 6, 7, 9999])), "outside the target's vocabulary"),
        (lambda request: (200, completion(request, prompt_token_ids=[0, *request["prompt"]])), "changed the prompt"),
        (lambda request: (200, completion(request, finish_reason="abort")), "gave up"),
        (lambda _: (200, {"choices": []}), "did not reply with a completion"),
        (lambda _: (200, "<html>"), "did not reply with JSON"),
        (lambda _: (401, f"bad key {KEY}"), "Set SPECALIGN_API_KEY"),
        (lambda _: (400, f"you sent Bearer {KEY}"), r"you sent Bearer \[key\]"),
        (lambda _: (307, "", {"Location": "/elsewhere"}), "replied 307"),
    ],
)
def test_a_wrong_server_is_refused_at_the_first_request(generate, server, reply, message):
    server.reply = reply
    with pytest.raises(UserError, match=message) as error:
        generate()
    assert len(server.requests) == 1
    assert KEY not in str(error.value)


def test_text_is_taken_only_when_allowed_and_says_so(generate, server, caplog, tmp_path):
    server.reply = lambda request: (200, completion(request, token_ids=None))
    example = generate("generate.server.allow_text=true")[0]

    # The mock's text is "ab", which is the last token of the vocabulary.
    answer = example.input_ids[len(example.prompt_ids) :]
    assert answer == [tiny.NUM_TOKENS - 1, tiny.EOS]
    assert "tokenised again" in caplog.text
    assert "text" in Corpus(tmp_path / "run" / "corpus").manifest.answered_by


def test_a_prompt_that_the_server_refuses_is_left_out_only_when_allowed(generate, server, tmp_path, caplog):
    # Only "Question 11?", on line 12, contains these tokens.
    marker_ids = tiny.make_tokenizer().encode("n 11?", add_special_tokens=False)
    marker = ", ".join(map(str, marker_ids))

    def refuse_one_prompt(request):
        return (500, "bad") if marker in str(request["prompt"]) else normal_reply(request)

    server.reply = refuse_one_prompt
    with pytest.raises(UserError, match=r"(?s)at line 12: .*max_failed_rows"):
        generate()

    examples = generate("generate.server.max_failed_rows=1")
    assert {example.row_id for example in examples} == set(range(24)) - {11}
    assert Corpus(tmp_path / "run" / "corpus").manifest.left_out == [11]
    assert "line 12 is left out" in caplog.text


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
    run = tmp_path / "run"
    caplog.set_level(logging.DEBUG)
    generate("stage=medusa", "train.max_steps=1", "tracker=wandb")

    assert runs.wandb_runs(run)
    assert KEY not in caplog.text
    files_with_key = [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert not files_with_key

    # A URL that someone wrote into run.json is ignored, so the server gets no further request.
    settings = json.loads((run / "run.json").read_text())["settings"]
    settings["generate.server.url"] = f"http://127.0.0.1:{server.server_port}"
    tiny.edit_json(run / "run.json", settings=settings)
    tiny.command(f"run_dir={run}", "stage=generate", "generate.max_new_tokens=2", "overwrite=true")
    assert len(server.requests) == 24


@pytest.mark.parametrize("url", ["http://me:{key}@127.0.0.1:{port}", "http://127.0.0.1:{port}?k={key}", "{key}"])
def test_a_key_in_the_address_is_refused_without_repeating_it(generate, server, url):
    url = url.format(key=KEY, port=server.server_port)
    with pytest.raises(UserError, match=r"generate\.server\.url") as error:
        generate(f"generate.server.url='{url}'")
    assert KEY not in str(error.value)

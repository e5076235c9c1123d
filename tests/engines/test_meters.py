"""Checks measuring a drafter in vLLM and SGLang, against a mock on loopback that imitates their replies.

The mock answers with specalign's decoder, so the figures read from it must equal that decoder's.
test_llama_server.py measures in a real engine.
"""

import json
import shutil
import threading
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import runs
import tiny

from specalign import UserError
from specalign.decoding.loop import Decoder
from specalign.decoding.request_stats import request_stats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter

PREFILL_SECONDS = 0.5
ROUND_SECONDS = 0.01


class MockEngine(BaseHTTPRequestHandler):
    """Serves vLLM's completions and metrics, and SGLang's /generate. The `start_engine` fixture sets its state."""

    def do_GET(self):
        if self.path == "/v1/models":
            self.send(json.dumps({"data": [{"id": "served", "owned_by": self.server.engine}]}))
        else:
            self.send_vllm_metrics()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Each line tries SGLang's key first, and falls back on vLLM's.
        options = request.get("sampling_params", request)
        prompt = request.get("input_ids") or request["prompt"]
        max_new_tokens = options.get("max_new_tokens") or options["max_tokens"]

        decoder = self.server.decoder
        sampling = SamplingParams(temperature=options["temperature"])
        output = decoder.decode(prompt, max_new_tokens, sampling, stop_ids=options["stop_token_ids"])
        stats = request_stats(output)
        num_drafts = stats.num_rounds if decoder.shape.depth else 0
        decode_seconds = stats.num_rounds * ROUND_SECONDS

        if self.path == "/generate":
            self.reply_as_sglang(stats, num_drafts, decode_seconds)
        else:
            self.reply_as_vllm(stats, num_drafts, decode_seconds)

    def reply_as_sglang(self, stats, num_drafts, decode_seconds):
        """Sends the tokens together with the request's counts."""
        meta_info = {"e2e_latency": PREFILL_SECONDS + decode_seconds, "first_token_latency": PREFILL_SECONDS}
        if num_drafts:
            meta_info["spec_verify_ct"] = num_drafts
            meta_info["spec_num_correct_drafts"] = stats.accepted
            meta_info["spec_num_proposed_drafts"] = num_drafts * self.server.decoder.shape.num_nodes
        meta_info.pop(self.server.omitted_key, None)
        self.send(json.dumps({"output_ids": stats.token_ids, "meta_info": meta_info}))

    def reply_as_vllm(self, stats, num_drafts, decode_seconds):
        """Sends only the tokens, and adds the request's counts to the server's counters."""
        self.server.counters.update(
            spec_decode_num_drafts_total=num_drafts,
            spec_decode_num_draft_tokens_total=num_drafts * self.server.decoder.shape.depth,
            spec_decode_num_accepted_tokens_total=stats.accepted,
            generation_tokens_total=len(stats.token_ids),
            request_prefill_time_seconds_sum=PREFILL_SECONDS,
            request_decode_time_seconds_sum=decode_seconds,
            request_decode_time_seconds_count=1 + self.server.num_other_requests,
        )
        self.send(json.dumps({"choices": [{"token_ids": stats.token_ids}]}))

    def send_vllm_metrics(self):
        """Sends the counters in Prometheus's format, split between two engine cores.

        vLLM updates its counters only after it has replied, so these values are one request for /metrics behind.
        """
        lines = ["# HELP vllm:spec_decode_num_drafts_total Drafts."]
        for name, total in self.server.published_counters.items():
            for core in (0, 1):
                lines.append(f'vllm:{name}{{engine="{core}",model_name="a b"}} {total / 2:e}')

        self.server.published_counters = self.server.counters.copy()
        self.send("\n".join(lines))

    def send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def exported(zoo, tmp_path_factory):
    """Returns a run folder with an exported EAGLE-3 drafter.

    It is trained on the evaluation prompts, since it could not predict a random target's answers to any others.
    """
    folder = tmp_path_factory.mktemp("meters")
    target = zoo.target("llama")
    eval_path = tiny.write_prompts(folder / "eval.jsonl", count=3, prefix="Riddle")
    records = [json.loads(line) for line in eval_path.read_text().splitlines()]
    prompts = [tiny.chat_prompt(target, record["messages"][0]["content"]) for record in records]
    examples = tiny.answered(target, prompts, length=16)
    _, checkpoint = tiny.train(folder, "eagle3", target, examples, steps=12)

    data_path = tiny.write_prompts(folder / "data.jsonl", count=10)
    common = [
        f"run_dir={folder}/run",
        f"target.model={zoo.folder('llama')}",
        f"eval.path={eval_path}",
        f"data.path={data_path}",
        "generate.max_new_tokens=4",
    ]
    tiny.command(*common, "stage=import", f"imported.model={checkpoint}", "name=eagle")
    tiny.command(*common, "stage=generate")
    tiny.command(*common, "stage=export")
    return folder / "run"


@pytest.fixture
def start_engine(zoo, exported):
    """Starts a mock engine, and returns its URL. Without a draft shape, the engine decodes with no drafter."""

    def start(engine, shape=None, omitted_key=None, num_other_requests=0):
        target = zoo.target("llama")
        proposer = StoredDrafter.open(exported / "export" / "eagle").load(target)

        server = servers.enter_context(HTTPServer(("127.0.0.1", 0), MockEngine))
        server.decoder = Decoder(target, proposer, DraftShape.parse(shape)) if shape else Decoder(target)
        server.engine = engine
        server.counters = Counter()
        server.published_counters = Counter()  # the counters as of the last request for /metrics
        server.omitted_key = omitted_key  # a key to leave out of SGLang's replies
        server.num_other_requests = num_other_requests  # other clients' requests that finish with each of ours

        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/v1"

    with ExitStack() as servers:
        yield start


@pytest.fixture
def evaluate(exported, tmp_path):
    """Evaluates a copy of the exported run, and returns its report."""
    run = shutil.copytree(exported, tmp_path / "run")

    def command(*settings):
        small = ["eval.max_new_tokens=16", "eval.shapes=[]", "eval.selection_rows=1"]
        tiny.command(f"run_dir={run}", "stage=evaluate", *small, *settings)
        return runs.report(run)

    return command


@pytest.mark.parametrize(("engine", "shape"), [("vllm", "chain:3"), ("sglang", "chain:3"), ("sglang", "tree:5x2")])
def test_the_engines_figures_are_reported_with_our_decoders(
    evaluate, start_engine, tmp_path, capsys, caplog, engine, shape
):
    is_default_shape = shape == "chain:3"
    settings = [
        f"eval.server.url={start_engine(engine, shape)}",
        f"eval.server.plain_url={start_engine(engine)}",
        f"serve={engine}",
    ]
    if not is_default_shape:
        settings.append(f"eval.server.draft_shape={shape}")
    report = evaluate(*settings)

    *_, in_decoder, plain_in_engine, in_engine = report["results"]
    assert in_decoder["backend"] == "specalign"
    assert plain_in_engine["backend"] == in_engine["backend"] == engine
    assert in_engine["draft_shape"] == shape
    assert in_engine["step"] == 0
    assert in_decoder.keys() - in_engine.keys() == {"differences"}

    assert in_engine["matches_plain"] == in_engine["matches_specalign"] == 1
    assert in_engine["accepted_length"] == in_decoder["accepted_length"] > 1.2
    assert 0.8 * in_decoder["acceptance_rate"] < in_engine["acceptance_rate"] <= in_decoder["acceptance_rate"]

    # Every round of the mock takes the same time, so its decoding speedup equals the accepted length.
    assert plain_in_engine["tokens_per_second"] == pytest.approx(1 / ROUND_SECONDS, rel=1e-4)
    assert in_engine["speedup"] == pytest.approx(in_decoder["accepted_length"], rel=1e-4)
    assert 1 < in_engine["end_to_end_speedup"] < in_engine["speedup"]

    # Neither warning about a wrongly started engine appears.
    assert "a round" not in caplog.text
    assert "accepts clearly less" not in capsys.readouterr().out

    if is_default_shape:
        assert report["recommendation"]["backend"] == engine
        assert report["recommendation"]["speedup"] == in_engine["speedup"]

    tiny.command(f"run_dir={tmp_path}/run", "stage=export")
    card = (tmp_path / "run" / "export" / "eagle" / "README.md").read_text()
    assert f"| {engine} | {shape} |" in card.lower()


def test_another_draft_length_is_noticed_and_one_server_gives_no_speedup(evaluate, start_engine, caplog, capsys):
    url = start_engine("vllm", shape="chain:9")
    report = evaluate(f"eval.server.url={url}")
    assert report["results"][-1]["speedup"] is None
    assert report["recommendation"]["backend"] == "specalign"

    printed = capsys.readouterr().out
    assert "drafted 9.0 tokens a round" in caplog.text
    assert "plain_url" in printed
    assert "accepts clearly less" in printed


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"engine": "vllm"}, [], "drafted nothing"),
        ({"engine": "vllm", "shape": 3, "num_other_requests": 1}, [], "answering others too"),
        ({"engine": "sglang", "shape": 3, "omitted_key": "first_token_latency"}, [], "--enable-metrics"),
        (
            {"engine": "sglang", "shape": 3, "omitted_key": "spec_num_correct_drafts"},
            [],
            "lacks 'spec_num_correct_drafts'",
        ),
        ({"engine": "a proxy", "shape": 3}, [], "is not vLLM, SGLang or llama.cpp"),
        ({"engine": "sglang", "shape": 3}, ["serve=vllm"], "is SGLang, and serve=vllm"),
        ({"engine": "vllm", "shape": 3}, ["eval.server.draft_shape=tree:5x2"], "cannot draft tree:5x2"),
        ({"engine": "vllm", "shape": 3}, ["name=other"], "has no drafter named other"),
        ({"engine": "vllm", "shape": 3}, ["eval.server.plain_url={url}"], "drafts too"),
    ],
)
def test_a_server_that_cannot_be_measured_is_refused(evaluate, start_engine, tmp_path, server, settings, message):
    url = start_engine(**server)
    settings = [setting.format(url=url) for setting in settings]
    with pytest.raises(UserError, match=message):
        evaluate(f"eval.server.url={url}", *settings)
    assert not (tmp_path / "run" / "report.json").exists()

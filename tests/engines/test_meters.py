"""Measuring in vLLM and SGLang, against a mock on loopback that replies as their source does.

The mock answers with specalign's decoder, so the figures read from it must equal that decoder's.
test_llama_server.py has a real engine.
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
    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            return self.send(json.dumps({"data": [{"id": "served", "owned_by": server.engine}]}))
        # Two engine cores, and counters that are updated only after the reply.
        lines = [
            f'vllm:{name}{{engine="{core}",model_name="a b"}} {total / 2:e}'
            for name, total in server.shown.items()
            for core in (0, 1)
        ]
        server.shown = server.totals.copy()
        self.send("\n".join(["# HELP vllm:spec_decode_num_drafts_total Drafts.", *lines]))

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        options = request.get("sampling_params", request)
        shape = server.decoder.shape
        prompt = request.get("input_ids") or request["prompt"]
        max_tokens = options.get("max_new_tokens") or options["max_tokens"]
        answer = request_stats(
            server.decoder.decode(prompt, max_tokens, SamplingParams(options["temperature"]), options["stop_token_ids"])
        )
        num_drafts = answer.num_rounds if shape.depth else 0
        seconds = answer.num_rounds * ROUND_SECONDS

        if self.path == "/generate":
            counts = {"e2e_latency": PREFILL_SECONDS + seconds, "first_token_latency": PREFILL_SECONDS}
            if num_drafts:
                counts |= {"spec_verify_ct": num_drafts, "spec_num_correct_drafts": answer.accepted}
                counts |= {"spec_num_proposed_drafts": num_drafts * shape.num_nodes}
            counts.pop(server.withheld, None)
            return self.send(json.dumps({"output_ids": answer.token_ids, "meta_info": counts}))
        server.totals.update(
            spec_decode_num_drafts_total=num_drafts,
            spec_decode_num_draft_tokens_total=num_drafts * shape.depth,
            spec_decode_num_accepted_tokens_total=answer.accepted,
            generation_tokens_total=len(answer.token_ids),
            request_prefill_time_seconds_sum=PREFILL_SECONDS,
            request_decode_time_seconds_sum=seconds,
            request_decode_time_seconds_count=1 + server.num_others,
        )
        self.send(json.dumps({"choices": [{"token_ids": answer.token_ids}]}))

    def send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def exported(zoo, tmp_path_factory):
    """A run whose EAGLE was trained on the evaluation prompts, since a random target cannot be guessed on others."""
    home, target = tmp_path_factory.mktemp("meters"), zoo.target("llama")
    prompts = [
        json.loads(line) for line in tiny.write_prompts(home / "eval.jsonl", 3, "Riddle").read_text().splitlines()
    ]
    rows = tiny.answered(target, [tiny.chat_prompt(target, row["messages"][0]["content"]) for row in prompts], 16)
    _, folder = tiny.train(home, "eagle3", target, rows, steps=12)
    common = [f"run_dir={home}/run", f"target.model={zoo.folder('llama')}", f"eval.path={home}/eval.jsonl"]
    common += [f"data.path={tiny.write_prompts(home / 'data.jsonl', 10)}", "generate.max_new_tokens=4"]
    tiny.command(*common, "stage=import", f"imported.model={folder}", "name=eagle")
    tiny.command(*common, "stage=generate")
    tiny.command(*common, "stage=export")
    return home / "run"


@pytest.fixture
def start(zoo, exported):
    def serve(engine, shape=None, withheld=None, num_others=0):
        server, target = servers.enter_context(HTTPServer(("127.0.0.1", 0), MockEngine)), zoo.target("llama")
        drafter = (StoredDrafter.open(exported / "export" / "eagle").load(target), DraftShape.parse(shape or 1))
        server.decoder = Decoder(target, *drafter) if shape else Decoder(target)
        server.engine = engine
        server.totals = Counter()
        server.shown = Counter()  # the totals as of the last request for /metrics
        server.withheld = withheld  # a key to leave out of SGLang's replies
        server.num_others = num_others  # other clients' requests that finish with each of ours
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/v1"

    with ExitStack() as servers:
        yield serve


@pytest.fixture
def evaluate(exported, tmp_path):
    def run(*settings):
        small = ["eval.max_new_tokens=16", "eval.shapes=[]", "eval.selection_rows=1"]
        tiny.command(f"run_dir={tmp_path}/run", "stage=evaluate", *small, *settings)
        return runs.report(tmp_path / "run")

    shutil.copytree(exported, tmp_path / "run")
    return run


@pytest.mark.parametrize(("engine", "shape"), [("vllm", "chain:3"), ("sglang", "chain:3"), ("sglang", "tree:5x2")])
def test_the_engines_figures_are_reported_with_our_decoders(evaluate, start, tmp_path, capsys, caplog, engine, shape):
    urls = [f"eval.server.url={start(engine, shape)}", f"eval.server.plain_url={start(engine)}"]
    shape_setting = [] if shape == "chain:3" else [f"eval.server.draft_shape={shape}"]
    report = evaluate(*urls, f"serve={engine}", *shape_setting)
    *_, in_decoder, plain, in_engine = report["results"]
    assert [r["backend"] for r in (in_decoder, plain, in_engine)] == ["specalign", engine, engine]
    assert (in_engine["draft_shape"], in_engine["step"]) == (shape, 0)
    assert in_engine["matches_plain"] == in_engine["matches_specalign"] == 1
    assert in_engine["accepted_length"] == in_decoder[
        "accepted_length"
    ] > 1.2 and in_decoder.keys() - in_engine.keys() == {"differences"}
    assert 0.8 * in_decoder["acceptance_rate"] < in_engine["acceptance_rate"] <= in_decoder["acceptance_rate"]
    assert plain["tokens_per_second"] == pytest.approx(1 / ROUND_SECONDS, rel=1e-4)
    assert in_engine["speedup"] == pytest.approx(in_decoder["accepted_length"], rel=1e-4)
    assert 1 < in_engine["end_to_end_speedup"] < in_engine["speedup"] and "a round" not in caplog.text
    assert "accepts clearly less" not in capsys.readouterr().out
    if shape == "chain:3":
        assert (report["recommendation"]["backend"], report["recommendation"]["speedup"]) == (
            engine,
            in_engine["speedup"],
        )
    tiny.command(f"run_dir={tmp_path}/run", "stage=export")
    assert f"| {engine} | {shape} |" in (tmp_path / "run" / "export" / "eagle" / "README.md").read_text().lower()


def test_another_draft_length_is_noticed_and_one_server_gives_no_speedup(evaluate, start, caplog, capsys):
    report = evaluate(f"eval.server.url={start('vllm', 'chain:9')}")
    assert report["results"][-1]["speedup"] is None and report["recommendation"]["backend"] == "specalign"
    output = capsys.readouterr().out
    assert "drafted 9.0 tokens a round" in caplog.text and "plain_url" in output and "accepts clearly less" in output


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        (["vllm"], [], "drafted nothing"),
        (["vllm", 3, None, 1], [], "answering others too"),
        (["sglang", 3, "first_token_latency"], [], "--enable-metrics"),
        (["sglang", 3, "spec_num_correct_drafts"], [], "lacks 'spec_num_correct_drafts'"),
        (["a proxy", 3], [], "is not vLLM, SGLang or llama.cpp"),
        (["sglang", 3], ["serve=vllm"], "is SGLang, and serve=vllm"),
        (["vllm", 3], ["eval.server.draft_shape=tree:5x2"], "cannot draft tree:5x2"),
        (["vllm", 3], ["name=other"], "has no drafter named other"),
        (["vllm", 3], ["eval.server.plain_url={url}"], "drafts too"),
    ],
)
def test_a_server_that_cannot_be_measured_is_refused(evaluate, start, tmp_path, server, settings, message):
    url = start(*server)
    with pytest.raises(UserError, match=message):
        evaluate(f"eval.server.url={url}", *(setting.format(url=url) for setting in settings))
    assert not (tmp_path / "run" / "report.json").exists()

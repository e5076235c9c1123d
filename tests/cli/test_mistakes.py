"""A new user's likeliest mistakes get a few lines with the remedy. The Hub here is a mock on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import runs
import tiny
import torch

from specalign import UserError
from specalign.cli.errors import explain
from specalign.target.runner import ModelRunner

REPLIES = {"gated": (403, "GatedRepo"), "typo": (401, "RepoNotFound"), "v9": (404, "RevisionNotFound")}


class Hub(BaseHTTPRequestHandler):
    """Refuses every request, with the error that a word in its path selects."""

    def do_GET(self):
        status, code = next((reply for word, reply in REPLIES.items() if word in self.path), (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


LOCATE = """
from specalign.utils.errors import UserError
from specalign.target.hub import constants, locate

def attempt(*request):
    try:
        locate(*request)
    except UserError as error:
        print(error)

attempt("org/gated")
attempt("org/typo")
attempt("org/model", "v9")
constants.ENDPOINT = {closed!r}
attempt("org/model")
constants.HF_HUB_OFFLINE = True
attempt("org/model")
"""


def run_against_hub(handler, code, home):
    """Runs the code with a mock Hub that this handler serves, and returns its output."""
    with HTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        # A process of its own, because the client reads these when it is imported.
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
        output = runs.execute(sys.executable, "-c", code, env=environment, cwd=runs.ROOT)
        hub.shutdown()
    return output


def test_a_model_that_the_hub_does_not_supply(tmp_path):
    lines = run_against_hub(Hub, LOCATE.format(closed=f"http://127.0.0.1:{runs.free_port()}"), tmp_path).splitlines()
    remedies = [
        "Ask for access",
        "Check the spelling",
        "has no revision v9",
        "cannot be reached",
        "HF_HUB_OFFLINE is set",
    ]
    assert all(remedy in line for remedy, line in zip(remedies, lines[:5], strict=True)), lines


class Mirror(Hub):
    """Reports one commit as the model's latest, and serves the files of another."""

    reported_commit = "a" * 40
    served_commit = "b" * 40
    files = ("config.json", "model.safetensors")

    def do_GET(self):
        if self.reported_commit in self.path:
            super().do_GET()
            return

        answer = {
            "id": "org/model",
            "sha": self.reported_commit,
            "siblings": [{"rfilename": name} for name in self.files],
        }
        if "/tree/" in self.path:
            answer = [
                {"type": "file", "path": name, "size": 2, "oid": sha1(name.encode()).hexdigest()} for name in self.files
            ]
        body = json.dumps({} if "/resolve/" in self.path else answer).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.served_commit)
        self.send_header("ETag", sha1(self.path.rpartition("/")[2].encode()).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_a_mirror_that_names_a_commit_which_it_lacks_still_supplies_the_model(tmp_path):
    code = """
from specalign.target.hub import constants, locate

online = locate("org/model")
constants.HF_HUB_OFFLINE = True
assert locate("org/model") == online
"""
    run_against_hub(Mirror, code, tmp_path)
    assert {file.name for file in tmp_path.glob(f"**/snapshots/{Mirror.served_commit}/*")} == set(Mirror.files)


def test_a_target_beyond_the_memory_is_refused_before_it_is_loaded(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("specalign.workspace.target_loading.device_bytes", lambda *_: 1000)
    monkeypatch.setattr(ModelRunner, "load", lambda *_: pytest.fail("the target was loaded"))
    with pytest.raises(UserError, match=r"needs .* GB in float32.*quantised or smaller"):
        tiny.command(f"run_dir={tmp_path}", f"target.model={zoo.folder('llama')}", "stage=generate")


def test_running_out_of_memory_names_the_remedy():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(1 << 50)
    for error in (on_cpu.value, torch.OutOfMemoryError("CUDA out of memory."), MemoryError()):
        message = explain(error)
        assert "stage=plan" in message
        assert len(message.splitlines()) == 2


def test_prompts_beyond_the_context_name_it(zoo, tmp_path):
    (tmp_path / "long.txt").write_text(f"{'word ' * 99}\n{'x' * 10**6}\n")
    with pytest.raises(UserError, match=r"fills the target's context of 256.*\n.*more characters than fit"):
        tiny.command(f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", f"data.path={tmp_path}/long.txt")


@pytest.mark.parametrize("mistake", ["train.max_stepz=3", "target.dtype=half", "target.device=gpu", "data.answers=old"])
def test_a_bad_setting_is_refused_without_importing_torch(tmp_path, mistake):
    code = "import sys; sys.modules['torch'] = None; from specalign.cli.main import main; main()"
    environment = os.environ | {"PYTHONPATH": str(runs.ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", code, mistake], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode
    assert mistake.partition("=")[0] in result.stderr
    assert len(result.stderr.splitlines()) <= 2

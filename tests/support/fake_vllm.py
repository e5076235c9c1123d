"""Stands in for `vllm serve` in the tests of a server's life cycle. It has a worker, as vLLM has, and no model."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if "--fail" in sys.argv:
    print("ValueError: no room for the KV cache", *["a later line"] * 50, sep="\n")
    sys.exit(3)

# The worker ignores SIGTERM.
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"])
STATE = {"pids": [os.getpid(), worker.pid], "arguments": sys.argv[1:], "variables": dict(os.environ)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = STATE | {"data": [{"id": "model", "owned_by": "vllm", "max_model_len": 100}]}
        is_allowed = self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        self.send_response(200 if is_allowed and "--never-ready" not in sys.argv else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()

"""Starts vLLM with a drafter, and measures a request from its Prometheus counters."""

import json
import re
import time
from collections import Counter
from typing import Any

from specalign.decoding.shapes import DraftShape
from specalign.engines.aux_states import IN_VLLM
from specalign.engines.base import Engine, EngineAnswer, Launch, caching_advice, with_cache_salt
from specalign.engines.connection import Connection
from specalign.utils.errors import require

# A line of /metrics, such as `vllm:generation_tokens_total{engine="0"} 1.2e+03`. The groups are its name and value.
_METRIC_LINE = re.compile(r"^vllm:(\w+)(?:\{.*\})? ([\d.e+-]+)$", re.MULTILINE)
# The metric that counts finished requests.
_NUM_FINISHED = "request_decode_time_seconds_count"
# The counters are updated some time after the reply is sent. This is how long we wait for that.
_METRICS_TIMEOUT_SECONDS = 10
_METRICS_POLL_SECONDS = 0.05


class VllmEngine(Engine):
    """vLLM. Its replies hold no counts, so a request is measured by the change in the whole server's counters."""

    name = "vllm"
    title = "vLLM"
    aux_states = IN_VLLM

    advice = (
        "An unsharded draft: under `--tensor-parallel-size`, vLLM 0.35 splits the drafter like the target, so its "
        "attention heads must divide by that size. It accepts `draft_tensor_parallel_size`, and EAGLE ignores it.",
        caching_advice(
            no_chunked_prefill="--no-enable-chunked-prefill",
            no_prefix_cache="--no-enable-prefix-caching",
        ),
    )
    acceptance_metric = (
        "accepted length: 1 + `vllm:spec_decode_num_accepted_tokens_total` / `vllm:spec_decode_num_drafts_total`"
    )
    tested_with = (
        "vLLM 0.36.0 on a CPU has served distilled, EAGLE-1, EAGLE-3, DFlash 1 and 2, DSpark and MTP drafters with "
        "such commands, and took the same rounds as specalign's decoder. No GPU has run one."
    )

    def serve_arguments(self, launch: Launch) -> list[str]:
        return ["vllm", "serve", launch.target, *launch.revision_flag, *speculative_flags(launch)]

    def measure(self, connection: Connection, request: dict[str, Any], shape: DraftShape) -> EngineAnswer:
        before = read_metrics(connection)
        reply = connection.json("v1/completions", with_cache_salt(request))
        token_ids = reply["choices"][0]["token_ids"]
        increase = wait_for_increase(connection, before)

        # The last round may generate tokens beyond the end of the answer.
        max_generated = len(token_ids) + shape.depth + 1
        require(
            increase[_NUM_FINISHED] == 1 and increase["generation_tokens_total"] <= max_generated,
            f"{connection.url} is answering others too, and its counters are shared. Measure on an idle server.",
        )

        # A server with no drafter counts no drafts, and runs one round for each token after the first.
        num_rounds = round(increase["spec_decode_num_drafts_total"]) or len(token_ids) - 1
        return EngineAnswer(
            token_ids=token_ids,
            num_rounds=num_rounds,
            num_drafted=round(increase["spec_decode_num_draft_tokens_total"]),
            num_accepted=round(increase["spec_decode_num_accepted_tokens_total"]),
            prefill_seconds=increase["request_prefill_time_seconds_sum"],
            decode_seconds=increase["request_decode_time_seconds_sum"],
        )


def speculative_flags(launch: Launch) -> list[str]:
    speculative_config = {
        "method": launch.support.algorithm,
        "model": launch.drafter,
        "num_speculative_tokens": launch.shape.depth,
    }
    if launch.support.holds_target:
        del speculative_config["model"]
    return ["--speculative-config", json.dumps(speculative_config)]


def read_metrics(connection: Connection) -> Counter[str]:
    """Returns the server's metrics by name, each summed over its labels."""
    totals: Counter[str] = Counter()
    for name, value in _METRIC_LINE.findall(connection.text("metrics")):
        totals[name] += float(value)  # type: ignore[assignment]
    return totals


def wait_for_increase(connection: Connection, before: Counter[str], num_requests: int = 1) -> Counter[str]:
    """Polls until the server has counted the finished requests, and returns each metric's increase since `before`."""
    deadline = time.monotonic() + _METRICS_TIMEOUT_SECONDS
    while True:
        increase = read_metrics(connection) - before
        if increase[_NUM_FINISHED] >= num_requests:
            return increase

        require(
            time.monotonic() < deadline,
            f"{connection.url} counts no requests. Start it without --disable-log-stats.",
        )
        time.sleep(_METRICS_POLL_SECONDS)

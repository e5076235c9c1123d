"""Puts a vLLM server under load, and reads its throughput and acceptance."""

import time
from collections.abc import Sequence
from typing import Any

from specalign.decoding.request_stats import RequestStats
from specalign.engines.base import with_cache_salt
from specalign.engines.connection import Connection
from specalign.engines.vllm.engine import read_metrics, wait_for_increase
from specalign.utils.concurrency import map_on_threads


def measure_under_load(connection: Connection, requests: Sequence[dict[str, Any]], concurrency: int) -> RequestStats:
    """Keeps `concurrency` requests in flight until all are answered, and sums them as if they were one request.

    The time is the client's, from the first request to the last reply, so it includes the prefills.
    """

    def send(index: int) -> tuple[int, list[int]]:
        reply = connection.json("v1/completions", with_cache_salt(requests[index]))
        return index, reply["choices"][0]["token_ids"]

    before = read_metrics(connection)
    started = time.perf_counter()
    answers = [token_ids for _, token_ids in sorted(map_on_threads(send, range(len(requests)), concurrency))]
    seconds = time.perf_counter() - started
    increase = wait_for_increase(connection, before, num_requests=len(requests))

    # The figures take the first token for the prefill's, so only one prefill token is kept.
    token_ids = answers[0][:1] + [token for answer in answers for token in answer[1:]]
    return RequestStats(
        token_ids=token_ids,
        num_rounds=round(increase["spec_decode_num_drafts_total"]) or len(token_ids) - 1,
        offered=round(increase["spec_decode_num_draft_tokens_total"]),
        accepted=round(increase["spec_decode_num_accepted_tokens_total"]),
        prefill_seconds=0.0,
        decode_seconds=seconds,
    )
